"""The cases in which predictions are held against torch's CUDA allocator.

The models have realistic widths and few layers. Each case names the compute capability of the null GPU that runs it.
"""

from typing import Any, NamedTuple


def decoder(model_type, width=2048, heads=16, vocabulary=32000, **settings):
    sizes = {"hidden_size": width, "num_attention_heads": heads, "vocab_size": vocabulary, "num_hidden_layers": 2}
    return {"model_type": model_type, **sizes, **settings}


GROUPED = {"intermediate_size": 5632, "num_key_value_heads": 4}
LLAMA = decoder("llama", max_position_embeddings=4096, **GROUPED)
# Offloaded tensors are real host memory even on the null GPU, so those cases get a smaller model.
SMALL_LLAMA = decoder("llama", 1024, 8, 16000, intermediate_size=2816, num_key_value_heads=2)
DEEP_LLAMA = SMALL_LLAMA | {"num_hidden_layers": 12, "vocab_size": 2000}
MISTRAL = decoder("mistral", sliding_window=512, **GROUPED)
QWEN2 = decoder("qwen2", 1536, 12, 151936, intermediate_size=8960, num_key_value_heads=2, tie_word_embeddings=True)
QWEN3 = decoder("qwen3", vocabulary=151936, **GROUPED)
GEMMA = decoder("gemma", 2048, 8, 64000, intermediate_size=16384, num_key_value_heads=1, head_dim=256)
GEMMA2 = decoder("gemma2", 2304, 8, 64000, intermediate_size=9216, num_key_value_heads=4, head_dim=256)
PHI = decoder("phi", 2560, 32, 51200, intermediate_size=10240)
PHI3 = decoder("phi3", 3072, 32, 32064, intermediate_size=8192)
OLMO2 = decoder("olmo2", intermediate_size=8192, vocabulary=100352)
NEOX = decoder("gpt_neox", intermediate_size=8192, vocabulary=50304)
OPT = decoder("opt", 2048, 32, 50272, ffn_dim=8192, word_embed_proj_dim=2048)
FALCON = decoder("falcon", 2048, 32, 65024)
MIXTRAL = decoder("mixtral", 1024, 8, intermediate_size=3584, num_key_value_heads=2)
GPT2 = {"model_type": "gpt2", "n_embd": 1024, "n_head": 16, "n_layer": 2}
CODEGEN = {"model_type": "codegen", "n_embd": 2560, "n_head": 32, "n_layer": 2, "rotary_dim": 64}
BLOOM = {"model_type": "bloom", "hidden_size": 1024, "n_head": 16, "n_layer": 2, "vocab_size": 60000}
BERT = {"model_type": "bert", "num_hidden_layers": 2}
ROBERTA = {"model_type": "roberta", "num_hidden_layers": 2, "max_position_embeddings": 514}
T5 = {"model_type": "t5", "d_model": 1024, "d_ff": 4096, "num_layers": 2, "num_heads": 16}
BART = {"model_type": "bart", "encoder_layers": 2, "decoder_layers": 2}

LORA = {"lora": {"r": 16, "lora_dropout": 0.05}}
QLORA = LORA | {"quantize": "nf4"}
RECOMPUTE = {"activation_checkpointing": True}
LONG = {"batch_size": 1, "seq_len": 4096}
# The weights take over half of the allocator's share, so DeepSpeed has to flatten them on the host.
SHORT_GPU = {"gpu_memory": "2784MiB", "batch_size": 1, "seq_len": 32}
TORCH_LAYERS = "tests.accuracy.torch_layers:build"
TWO_GPUS = {"max_memory": {0: "800MiB", 1: "4GiB"}, "ranks": 1}


class Case(NamedTuple):
    capability: int
    # In mode gpu every rank is a process with a null GPU of its own.
    mode: str
    settings: dict[str, Any]


def case(capability, backend, model, mode="emulated", **settings):
    return Case(capability, mode, {"backends": [backend], "model": model, "ranks": 4, **settings})


CASES = {
    "llama ds": case(90, "ds", LLAMA),
    "llama ds library": case(80, "ds", LLAMA, tuning="library", grad_accum=2),
    "llama ds stage 2, 3 ranks": case(80, "ds", LLAMA, stage=2, ranks=3, grad_clip=1),
    "llama ds stage 1 fp16": case(90, "ds", LLAMA, stage=1, precision="fp16"),
    "gpt2 ds stage 0": case(80, "ds", GPT2, stage=0),
    "llama ds offload": case(90, "ds", SMALL_LLAMA, offload="all", grad_accum=2),
    "llama ds stage 2 offload": case(80, "ds", SMALL_LLAMA, stage=2, offload="optimizer"),
    "llama ds stage 2 on a short GPU": case(90, "ds", DEEP_LLAMA, stage=2, offload="optimizer", **SHORT_GPU),
    "qwen2 ds trainer": case(90, "ds", QWEN2, driver="trainer", **RECOMPUTE),
    "neox ds accelerate fp32": case(80, "ds", NEOX, driver="accelerate", precision="fp32"),
    "llama ds lora": case(90, "ds", LLAMA, **LORA, **LONG),
    "opt ds, 2 real ranks": case(80, "ds", OPT, "gpu", ranks=2),
    "llama fairscale": case(90, "fairscale", LLAMA, seq_len=2048),
    "codegen fairscale fp16": case(80, "fairscale", CODEGEN, precision="fp16", **RECOMPUTE),
    "llama fairscale root": case(80, "fairscale", LLAMA, wrap="root", tuning="library"),
    "llama fairscale offload": case(90, "fairscale", SMALL_LLAMA, offload="all"),
    "qwen3 fairscale stage 1": case(90, "fairscale", QWEN3, stage=1),
    "llama fairscale stage 2": case(80, "fairscale", LLAMA, stage=2, grad_accum=2),
    "llama fairscale stage 1, 3 real ranks": case(80, "fairscale", LLAMA, "gpu", stage=1, ranks=3),
    "neox fairscale stage 2, 2 real ranks": case(90, "fairscale", NEOX, "gpu", stage=2, ranks=2, grad_accum=2),
    "llama fairscale stage 2, 4 real ranks": case(80, "fairscale", LLAMA, "gpu", stage=2, seq_len=2048),
    "llama ds stage 2, 4 real ranks": case(90, "ds", LLAMA, "gpu", stage=2, seq_len=2048),
    "qwen2 ds stage 1, 3 real ranks": case(80, "ds", QWEN2, "gpu", stage=1, ranks=3),
    "gpt2 fairscale, 2 real ranks": case(90, "fairscale", GPT2, "gpu", ranks=2),
    "llama fsdp": case(80, "fsdp", LLAMA, seq_len=2048),
    "llama fsdp long": case(90, "fsdp", LLAMA, **LONG, **RECOMPUTE),
    "mistral fsdp window": case(90, "fsdp", MISTRAL, seq_len=2048),
    "gemma fsdp stage 2": case(80, "fsdp", GEMMA, stage=2),
    "phi fsdp fp16": case(90, "fsdp", PHI, precision="fp16", grad_clip=1),
    "llama fsdp hybrid": case(90, "fsdp", LLAMA, shard_group=2, grad_accum=2),
    "llama fsdp offload": case(80, "fsdp", SMALL_LLAMA, offload="all"),
    "llama fsdp lora": case(80, "fsdp", LLAMA, **LORA),
    "llama fsdp lora, original parameters": case(
        80, "fsdp", LLAMA, "gpu", ranks=3, fsdp={"use_orig_params": True}, **LORA
    ),
    "llama fsdp qlora": case(90, "fsdp", LLAMA, **QLORA, **RECOMPUTE),
    "llama fsdp accelerate": case(90, "fsdp", SMALL_LLAMA, driver="accelerate", grad_accum=2),
    "gpt2 fsdp trainer": case(80, "fsdp", GPT2, driver="trainer"),
    "bloom fsdp": case(80, "fsdp", BLOOM, batch_size=4),
    "t5 fsdp": case(90, "fsdp", T5, batch_size=4),
    "olmo2 fsdp, 3 real ranks": case(90, "fsdp", OLMO2, "gpu", ranks=3),
    "llama fsdp2": case(90, "fsdp2", LLAMA),
    "llama fsdp2 fp32": case(80, "fsdp2", LLAMA, precision="fp32", seq_len=2048),
    "llama fsdp2 eager dropout": case(80, "fsdp2", LLAMA, attention="eager", dropout=0.1, seq_len=2048),
    "qwen3 fsdp2, 3 ranks": case(80, "fsdp2", QWEN3, ranks=3, grad_clip=1),
    "gemma2 fsdp2": case(90, "fsdp2", GEMMA2, seq_len=1024, **RECOMPUTE),
    "phi3 fsdp2 pure-bf16": case(80, "fsdp2", PHI3, precision="pure-bf16", optimizer_kernel="foreach"),
    "falcon fsdp2 stage 2": case(90, "fsdp2", FALCON, stage=2),
    "mixtral fsdp2": case(90, "fsdp2", MIXTRAL, seq_len=2048),
    "llama fsdp2 offload": case(90, "fsdp2", SMALL_LLAMA, offload="all", grad_accum=2),
    "llama fsdp2 lora": case(90, "fsdp2", LLAMA, **LORA, **RECOMPUTE, **LONG),
    "llama fsdp2 trainer": case(80, "fsdp2", SMALL_LLAMA, driver="trainer"),
    "opt fsdp2 sgd": case(80, "fsdp2", OPT, optimizer="sgd", seq_len=2048),
    "bart fsdp2": case(80, "fsdp2", BART, batch_size=8),
    "neox fsdp2, 3 real ranks": case(80, "fsdp2", NEOX, "gpu", ranks=3),
    "bert ddp": case(90, "ddp", BERT, batch_size=32),
    "roberta ddp fp16": case(80, "ddp", ROBERTA, batch_size=8, precision="fp16"),
    "t5 ddp": case(80, "ddp", T5, batch_size=8),
    "gpt2 ddp library": case(90, "ddp", GPT2, tuning="library", optimizer_kernel="foreach"),
    "llama ddp adafactor": case(80, "ddp", LLAMA, optimizer="adafactor"),
    "llama ddp qlora, 1 rank": case(80, "ddp", LLAMA, ranks=1, **QLORA),
    "qwen2 ddp accelerate": case(90, "ddp", QWEN2, driver="accelerate", grad_accum=2),
    "gpt2 ddp, 2 real ranks": case(80, "ddp", GPT2, "gpu", ranks=2),
    "torch layers ddp": case(80, "ddp", TORCH_LAYERS, batch_size=8, seq_len=1000),
    "torch layers ddp fp16": case(90, "ddp", TORCH_LAYERS, batch_size=8, precision="fp16"),
    "torch layers fsdp2": case(90, "fsdp2", TORCH_LAYERS, batch_size=8, seq_len=1001),
    "llama device-map": case(80, "device-map", LLAMA, "gpu", **TWO_GPUS),
    "gpt2 device-map": case(90, "device-map", GPT2, "gpu", max_memory={0: "280MiB", 1: "4GiB"}, ranks=1),
    "llama fsdp2 fp16 sm75": case(75, "fsdp2", LLAMA, precision="fp16", seq_len=2048),
    "gpt2 ddp fp16 sm75": case(75, "ddp", GPT2, precision="fp16", batch_size=4),
    "gemma fsdp sm86": case(86, "fsdp", GEMMA, seq_len=2048, dropout=0.1),
    "mixtral fsdp fp16": case(90, "fsdp", MIXTRAL, precision="fp16"),
    "mixtral fsdp sm86": case(86, "fsdp", MIXTRAL),
    "llama fsdp sm100": case(100, "fsdp", LLAMA, seq_len=1023),
    "phi fsdp2 sm86": case(86, "fsdp2", PHI, seq_len=2048),
}
