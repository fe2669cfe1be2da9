"""Predictions for each task, against torch's own CUDA allocator. docs/models.md has the figures."""

import pytest

from tests.accuracy import compare
from tests.accuracy.cases import BART, BERT, LLAMA, LORA, QLORA, RECOMPUTE, SMALL_LLAMA, T5, case
from tests.accuracy.test_peaks import check, check_on_the_visible_gpu

TEXT = {key: value for key, value in SMALL_LLAMA.items() if key != "model_type"}
REWARD = SMALL_LLAMA | {"architectures": ["LlamaForSequenceClassification"], "num_labels": 1}
SIGLIP = {"num_hidden_layers": 2, "image_size": 448, "patch_size": 14, "vision_use_head": False}
GEMMA3 = {"model_type": "gemma3", "text_config": TEXT | {"head_dim": 128}, "vision_config": SIGLIP}
QWEN_VL = {
    "model_type": "qwen2_5_vl",
    "text_config": TEXT,
    "vision_config": {"depth": 2, "hidden_size": 1280, "out_hidden_size": 1024, "fullatt_block_indexes": [1]},
}
CLIP = {"model_type": "clip_vision_model", "num_hidden_layers": 3, "image_size": 336, "patch_size": 14}
LLAVA = {"model_type": "llava", "text_config": SMALL_LLAMA, "vision_config": CLIP}
WHISPER = {"model_type": "whisper", "encoder_layers": 2, "decoder_layers": 2}
WAV2VEC2 = {"model_type": "wav2vec2", "num_hidden_layers": 2}
VIT = {"model_type": "vit", "num_hidden_layers": 2}
RESNET = {"model_type": "resnet", "depths": [1, 1, 1, 1]}
BNB = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": False}
PADDED = {"padding": 0.1}
DPO = {"task": "dpo", "seq_len": 1024}

CASES = {
    "padded llama fsdp2": case(90, "fsdp2", SMALL_LLAMA, seq_len=2048, **PADDED),
    "padded bert ddp": case(80, "ddp", BERT, batch_size=16, **PADDED),
    "padded t5 fsdp": case(90, "fsdp", T5, batch_size=4, **PADDED),
    "reward ds": case(90, "ds", REWARD, seq_len=2048, **PADDED),
    "reward fsdp lora": case(80, "fsdp", REWARD, seq_len=2048, **LORA),
    "bart classification fsdp2": case(80, "fsdp2", BART, task="classification", batch_size=8),
    "token classification fairscale": case(80, "fairscale", BERT, task="token-classification", batch_size=16),
    "question answering ddp trainer": case(90, "ddp", BERT, task="question-answering", batch_size=16, driver="trainer"),
    "gemma3 fsdp2": case(90, "fsdp2", GEMMA3, seq_len=1024, images=2),
    "gemma3 ds checkpointed": case(80, "ds", GEMMA3, seq_len=1024, **RECOMPUTE),
    "gemma3 ddp on text": case(90, "ddp", GEMMA3, images=0),
    "qwen-vl fsdp": case(90, "fsdp", QWEN_VL, seq_len=1024, images={"size": 672}, **PADDED),
    "qwen-vl fsdp2 qlora": case(80, "fsdp2", QWEN_VL, **QLORA, **RECOMPUTE),
    "llava ddp": case(80, "ddp", LLAVA, seq_len=1024),
    "whisper fsdp": case(90, "fsdp", WHISPER, batch_size=4),
    "whisper ds trainer": case(80, "ds", WHISPER, batch_size=4, driver="trainer", **RECOMPUTE),
    "ctc fsdp2": case(90, "fsdp2", WAV2VEC2, audio_seconds=5),
    "audio classification ddp": case(80, "ddp", WAV2VEC2, task="audio-classification", audio_seconds=5),
    "vit fsdp2": case(90, "fsdp2", VIT, batch_size=64),
    "resnet ddp": case(80, "ddp", RESNET, batch_size=16),
    "dpo ds": case(90, "ds", SMALL_LLAMA, **DPO),
    "dpo ds stage 2, standard loss": case(80, "ds", SMALL_LLAMA, stage=2, loss="standard", **DPO),
    "dpo fsdp": case(80, "fsdp", SMALL_LLAMA, **DPO, **RECOMPUTE),
    "dpo fsdp2 trainer": case(90, "fsdp2", SMALL_LLAMA, driver="trainer", **DPO, **PADDED),
    "dpo fairscale": case(90, "fairscale", SMALL_LLAMA, **DPO),
    "dpo ddp lora": case(80, "ddp", SMALL_LLAMA, **DPO, **LORA),
    "4-bit checkpoint ddp": case(80, "ddp", LLAMA | {"quantization_config": BNB}, **LORA),
}
# None has a convolution, for which a real GPU takes a cuDNN workspace that is not predicted.
FEW_CASES = ["padded llama fsdp2", "reward fsdp lora", "dpo ds"]


@pytest.mark.gpu
def test_a_few_tasks_match_the_visible_gpu(predict):
    check_on_the_visible_gpu(predict, CASES, FEW_CASES)


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_every_task_matches_null_gpus(predict):
    # CTC finds its lengths from a mask over the audio's samples, so tensors of that size need their values.
    check(predict, CASES, compare.measure_on_null_gpus(CASES, NULLGPU_REAL_BYTES="1300000"))


@pytest.mark.slow
def test_linear_attention_matches_null_gpus(predict):
    """With flash-linear-attention installed, both sides run its wrappers. Without it, both run plain torch code."""
    model = TEXT | {"model_type": "qwen3_5_text", "num_hidden_layers": 4, "head_dim": 128}
    cases = {
        "linear attention fsdp2": case(90, "fsdp2", model, seq_len=2048),
        "linear attention ds lora": case(80, "ds", model, seq_len=2048, **LORA, **RECOMPUTE),
    }
    check(predict, cases, compare.measure_on_null_gpus(cases))


@pytest.mark.gpu
def test_a_pass_under_inference_mode_matches_the_visible_gpu(predict):
    teacher = {"model": "tests.accuracy.teacher:build", "ranks": 1, "batch_size": 8, "seq_len": 2048}
    # autocast would cache its copies of trainable weights, but not under inference mode.
    cases = {f"frozen={each}": case(90, "ddp", model_args={"is_frozen": each}, **teacher) for each in (True, False)}
    check_on_the_visible_gpu(predict, cases, cases)
