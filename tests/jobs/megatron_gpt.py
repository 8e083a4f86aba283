"""Megatron-Core's GPT with tied embeddings. Arguments: the data, tensor and pipeline parallel sizes."""

import sys

import ranks
import torch
from witness import Witness

LAYERS, WIDTH, VOCABULARY, LENGTH, BATCH, MICRO_BATCHES = 4, 256, 4096, 128, 2, 4
PARAMETERS = (VOCABULARY + LENGTH + 2) * WIDTH + LAYERS * (12 * WIDTH + 13) * WIDTH


def main():
    data, tensor, pipeline = map(int, sys.argv[1:])
    ranks.join(data * tensor * pipeline)
    # Megatron starts CUDA when it is imported, which must come after the fork.
    from megatron.core import distributed, optimizer, parallel_state, pipeline_parallel, tensor_parallel
    from megatron.core.models.gpt import GPTModel, gpt_layer_specs
    from megatron.core.transformer import TransformerConfig

    parallel_state.initialize_model_parallel(tensor, pipeline)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    precision = {"bf16": True, "params_dtype": torch.bfloat16}
    config = TransformerConfig(
        num_layers=LAYERS,
        hidden_size=WIDTH,
        num_attention_heads=8,
        tensor_model_parallel_size=tensor,
        pipeline_model_parallel_size=pipeline,
        pipeline_dtype=torch.bfloat16,
        finalize_model_grads_func=distributed.finalize_model_grads,
        **precision,
    )
    first = parallel_state.is_pipeline_first_stage()
    gpt = GPTModel(
        config,
        gpt_layer_specs.get_gpt_layer_local_spec(),
        VOCABULARY,
        LENGTH,
        pre_process=first,
        post_process=parallel_state.is_pipeline_last_stage(),
        share_embeddings_and_output_weights=True,
    )
    sharing = {"use_distributed_optimizer": data > 1}
    model = distributed.DistributedDataParallel(
        config, distributed.DistributedDataParallelConfig(**sharing), gpt.cuda().bfloat16()
    )
    adam = optimizer.get_megatron_optimizer(
        optimizer.OptimizerConfig(lr=1e-4, **precision, **sharing), [model]
    )
    witness = Witness({"parameters": PARAMETERS, "trainable": PARAMETERS})
    witness.holds(gpt.parameters())

    def forward(_batches, stage):
        ids = torch.randint(VOCABULARY, (BATCH, LENGTH)).cuda()
        if first and parallel_state.get_tensor_model_parallel_rank() == 0:
            witness.fed(ids)
        positions = torch.arange(LENGTH).repeat(BATCH, 1).cuda()
        mask = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool).triu(1).cuda()
        return stage(ids, positions, mask, labels=ids), lambda losses: (losses.mean(), {})

    for _ in range(5):
        model.zero_grad_buffer()
        adam.zero_grad()
        pipeline_parallel.get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=None,
            model=model,
            num_microbatches=MICRO_BATCHES,
            seq_length=LENGTH,
            micro_batch_size=BATCH,
            forward_only=False,
        )
        adam.step()
        witness.end_step()
    witness.write()
    ranks.leave()


if __name__ == "__main__":
    main()
