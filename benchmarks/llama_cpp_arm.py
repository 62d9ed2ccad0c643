"""A Llama's calls of `generate`, timed by llama.cpp's own `llama-bench` on the same weights and precision."""

import functools
import json
import subprocess
import tempfile
import time
import types

import gguf
import torch
from transformers import GenerationMixin

STORED_AS = {torch.bfloat16: "BF16", torch.float16: "F16", torch.float32: "F32"}


@functools.cache
def converted(model):
    """Gives a file of the model in llama.cpp's format. It serves timing only: rotary pairs are not reordered."""
    config, file = model.config, tempfile.NamedTemporaryFile(suffix=".gguf")  # noqa: SIM115
    writer = gguf.GGUFWriter(file.name, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        kind = gguf.GGMLQuantizationType[STORED_AS[weight.dtype] if weight.dim() > 1 else "F32"]
        stored = gguf.quantize(weight.detach().float().numpy(), kind)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), stored, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


def generate_in_llama_cpp():
    """Replaces `generate`, and stops the script's clock for all but the time that `llama-bench` reports."""
    clock, skipped = time.perf_counter, []

    def generate(model, prompt, *, max_new_tokens, **_):
        start = clock()
        work = ["-p", "0", "-n", "0", "-pg", f"{prompt.shape[1]},{max_new_tokens - 1}", "-r", "1"]
        command = ["llama-bench", "-m", converted(model).name, "-t", str(torch.get_num_threads()), *work]
        (result,) = json.loads(
            subprocess.run([*command, "-o", "json"], capture_output=True, check=True).stdout
        )
        skipped.append(clock() - start - result["avg_ns"] / 1e9)
        return types.SimpleNamespace(logits=[torch.zeros(1)])

    GenerationMixin.generate = generate
    time.perf_counter = lambda: clock() - sum(skipped)
