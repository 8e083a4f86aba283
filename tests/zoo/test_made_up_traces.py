"""Steps in traces that hold only kernels and GEMMs, as from a binary without source."""

import itertools
import json

import pytest
from support.paths import A100, BUILD
from zoo.scoring import report_of

STEPS, ROWS = 10, 2048
FOREACH = "void at::native::multi_tensor_apply_kernel<at::native::TensorListMetadata<{}>, at::native::{}>()"
FUSED_ADAM = FOREACH.format(4, "FusedAdamMathFunctor<float, 4>")
FOREACH_ADD = FOREACH.format(2, "BinaryOpListAlphaFunctor<float, 2, 2, 0>, std::plus<float>")
ELEMENTWISE = "void at::native::vectorized_elementwise_kernel<4, at::native::{}>()"
ADD, GELU = ELEMENTWISE.format("CUDAFunctor_add<float>"), ELEMENTWISE.format("GeluCUDAKernelImpl")
GEMM = "ampere_bf16_s16816gemm_bf16_256x128_ldg8_f2f_stages_64x3_tn"
HEADER = {"e": "header", "format": "fastmon-trace", "version": 2, "base_unix_s": 1_800_000_000}
BACKWARD = {"th": 1, "ph": "bwd"}


class Trace:
    def __init__(self):
        self.records = [HEADER | {"run": "made-up", "host": "made-up", "pid": 1}]
        self.now, self.kernels, self.numbers = 0, {}, itertools.count(1)
        self.add("device", name=A100, major=8, multiprocessors=108, bytes=80 << 30)

    def add(self, record, **fields):
        self.records.append({"e": record, "t": self.now} | fields)

    def launch(self, ns, work, **fields):
        work |= {"id": next(self.numbers), "s": 7}
        self.add("launch", **work, **fields)
        self.add("gpu", **work, t=self.now + 400, ns=ns)
        self.now += ns + 800

    def kernel(self, name, ns=15_000, **fields):
        if name not in self.kernels:
            self.kernels[name] = len(self.kernels) + 1
            self.add("kernel", dev=-1, k=self.kernels[name], name=name)
        self.launch(ns, {"k": self.kernels[name]}, n=128, **fields)

    def gemm(self, m, n, k, thread, **operands):
        call = next(self.numbers)
        self.add("gemm", call=call, type="bf16", output_type="bf16", m=m, n=n, k=k, **operands, **thread)
        self.kernel(GEMM, m * n * k // 100_000, call=call, **thread)

    def passes(self, widths, model=0):
        """A batch is fetched, and goes forward and backward through layers of these widths."""
        self.launch(4000, {"kind": "copy"}, dir="h2d", n=1 << 16)
        weights = (f"7f{model:02x}{layer:02x}000000" for layer in itertools.count())
        layers = list(zip(weights, itertools.pairwise(widths), strict=False))
        for weight, (inputs, outputs) in layers:
            self.gemm(outputs, ROWS, inputs, {}, ta=True, a=weight)
            self.kernel(GELU)
        for weight, (inputs, outputs) in reversed(layers):
            self.kernel(GELU, **BACKWARD)
            self.gemm(inputs, ROWS, outputs, BACKWARD, a=weight)
            self.gemm(inputs, outputs, ROWS, BACKWARD, tb=True, a="7e0000000000")

    def report(self, folder):
        self.add("end")
        lines = (json.dumps(record, separators=(",", ":")) + "\n" for record in self.records)
        (folder / "made-up.jsonl").write_text("".join(lines))
        return report_of(folder, BUILD)


def steps_and_updates(report):
    return report["summary"]["steps"], report["summary"]["updates_per_step"]


@pytest.mark.parametrize("adder", [ADD, FOREACH_ADD], ids=["plain", "foreach"])
def test_micro_batches_make_one_step_whatever_kernel_adds_their_gradients(adder, tmp_path):
    trace = Trace()
    for _ in range(STEPS):
        for _ in range(4):
            trace.passes([768, 3072] * 4 + [768])
            trace.kernel(adder)
        trace.kernel(FUSED_ADAM)
    assert steps_and_updates(trace.report(tmp_path)) == (STEPS, 1)


MODELS = {
    "three_models": [[448, 704, 192], [96, 576, 320, 832], [256, 1088, 128, 384, 48]],
    "two_big_models": [range(400, 1000, 8), range(1400, 2080, 8)],
}


@pytest.mark.parametrize("name", MODELS)
def test_models_that_are_updated_in_turn_make_one_step(name, tmp_path):
    trace = Trace()
    for _ in range(STEPS):
        for model, widths in enumerate(MODELS[name]):
            trace.passes(widths, model)
            trace.kernel(FUSED_ADAM)
    assert steps_and_updates(trace.report(tmp_path)) == (STEPS, len(MODELS[name]))
