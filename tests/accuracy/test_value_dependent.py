"""Real frameworks whose shapes depend on values. tests/estimate/test_values.py has them in small."""

import re
import subprocess

import pytest
from estimate.running import estimate_json
from support.paths import JOBS, PYTHON, ROOT
from support.shim_runs import environment

pytestmark = pytest.mark.slow

OFFLINE = {"HF_HUB_OFFLINE": 1, "USE_HUB_KERNELS": 0}


@pytest.mark.parametrize("trainer", ["sft", "dpo"])
def test_trl_needs_what_it_does_with_masks_from_the_host(trainer, tmp_path):
    job = [PYTHON, JOBS / "trl_trainers.py", trainer]
    whole = subprocess.run(
        [ROOT / "scripts/nullgpu", "NVIDIA H100 80GB HBM3", *job, "host"],
        env=environment(shim=False, CUDA_VISIBLE_DEVICES=0, TRITON_CACHE_DIR=tmp_path, **OFFLINE),
        capture_output=True,
        text=True,
        check=True,
    )
    report, _ = estimate_json("--gpu H100", *job, **OFFLINE)
    peak = int(re.search(r"^peak (\d+)", whole.stdout, re.M)[1])
    assert report["summary"]["peak_allocated_bytes"] == pytest.approx(peak, rel=0.002)
    assert report["estimate"]["worst_case"]


@pytest.mark.parametrize("experts", ["eager", "grouped_mm"])
def test_every_expert_of_a_mixtral_trains(experts):
    script = f"""
import torch, transformers
config = transformers.MixtralConfig(vocab_size=1000, hidden_size=4096, num_hidden_layers=4)
with torch.device("cuda"):
    model = transformers.AutoModelForCausalLM.from_config(
        config, dtype=torch.bfloat16, experts_implementation="{experts}"
    )
print("parameters", model.num_parameters())
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
for _ in range(4):
    ids = torch.randint(1000, (1, 256)).cuda()
    model(ids, labels=ids).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""
    report, output = estimate_json("--gpu a100-40gb", PYTHON, "-c", script, code=1, **OFFLINE)
    parameters = int(re.search(r"parameters (\d+)", output)[1])
    assert report["model"]["parameters"] == parameters
    assert report["summary"]["peak_allocated_bytes"] > 8 * parameters  # With gradients and two moments.
    assert report["estimate"]["executed_flops"] > 6 * 256 * 2 * 4 * 3 * 4096 * 14336  # Two experts a token.
