"""Other people's models, and the check that each traces, profiles, plans and splits."""

import random
import warnings

import torch

import partitioner as pt
from partitioner.introspection.templates import map_leaves
from partitioner.workloads.builtin import torchvision_names, torchvision_workload
from tests.splitting import assert_same_step, split_quietly

SEGMENTATION = [
    "fcn_resnet50",
    "fcn_resnet101",
    "deeplabv3_resnet50",
    "deeplabv3_resnet101",
    "deeplabv3_mobilenet_v3_large",
    "lraspp_mobilenet_v3_large",
]
DETECTORS = ["ssdlite320_mobilenet_v3_large", "fasterrcnn_mobilenet_v3_large_320_fpn"]
TIMM = [
    *("crossvit_tiny_240", "cait_xxs24_224", "coat_lite_tiny", "fastvit_t8"),
    *("convnextv2_atto", "cspresnet50", "deit_tiny_distilled_patch16_224", "dla34", "dpn68"),
    *("edgenext_xx_small", "efficientformer_l1", "ghostnet_100", "hrnet_w18_small", "levit_128s"),
    *("mixer_s32_224", "mobilevit_xxs", "nf_resnet26", "pit_ti_224", "poolformer_s12"),
    *("pvt_v2_b0", "repvgg_a0", "resnest14d", "tf_efficientnetv2_b0", "xcit_nano_12_p16_224"),
]
TRANSFORMERS = ["bert", "gpt2", "t5", "vit", "whisper"]


def families():
    return {
        "torchvision": torchvision_names(),
        "segmentation": SEGMENTATION,
        "detection": DETECTORS,
        "timm": TIMM,
        "transformers": TRANSFORMERS,
    }


def build(family, name):
    """The model, and the args and kwargs of a small batch."""
    if family == "torchvision":
        found = torchvision_workload(name)
        fixed = name.startswith(("vit", "maxvit", "inception"))
        images = found.args[0][: 1 if name.startswith("vit") else 2]
        return found.model, (images if fixed else torch.randn(2, 3, 64, 64),), {}
    if family in ("segmentation", "detection"):
        from torchvision.models import get_model

        return get_model(name, weights_backbone=None), (torch.rand(2, 3, 96, 96),), {}
    if family == "timm":
        import timm

        return timm.create_model(name), (torch.randn(2, 3, 224, 224),), {}
    model, kwargs = transformer(name)
    return model, (), kwargs


def transformer(name):
    import transformers as hf

    ids, mask = torch.randint(3, 99, (2, 12)), torch.ones(2, 12, dtype=torch.long)
    text = {"input_ids": ids, "attention_mask": mask}
    small = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    tokens = {"vocab_size": 99, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    if name == "bert":
        return hf.BertForMaskedLM(hf.BertConfig(intermediate_size=64, **small, **tokens)), text
    if name == "gpt2":
        return hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=32, n_layer=2, n_head=2, **tokens)), text
    if name == "t5":
        config = hf.T5Config(vocab_size=99, d_model=32, d_kv=16, d_ff=64, num_layers=2, num_heads=2)
        return hf.T5ForConditionalGeneration(config), text | {"decoder_input_ids": ids[:, :5]}
    if name == "vit":
        config = hf.ViTConfig(image_size=32, patch_size=8, intermediate_size=64, **small)
        return hf.ViTForImageClassification(config), {"pixel_values": torch.randn(2, 3, 32, 32)}
    sides = {"layers": 2, "attention_heads": 2, "ffn_dim": 64}
    config = hf.WhisperConfig(
        d_model=32,
        max_source_positions=20,
        decoder_start_token_id=1,
        **{
            f"{side}_{key}": value
            for side in ("encoder", "decoder")
            for key, value in sides.items()
        },
        **tokens,
    )
    audio = {"input_features": torch.randn(2, 80, 40), "decoder_input_ids": ids}
    return hf.WhisperForConditionalGeneration(config), audio


def another_batch(args, kwargs):
    args, kwargs = map_leaves(
        (args, kwargs), lambda t: torch.cat([t.flip(0), t[:1]]) if torch.is_tensor(t) else t
    )
    if "attention_mask" in kwargs:
        kwargs["attention_mask"][0, -3:] = 0
    return args, kwargs


def check(family, name):
    """Return the graph's node count and notes, or raise."""
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model, args, kwargs = build(family, name)
    # A detector trains only with boxes to find, and takes its images one by one.
    detector = family == "detection"
    other = (
        map_leaves((args, kwargs), lambda t: t.flip(0)) if detector else another_batch(args, kwargs)
    )
    for mode in ["inference"] if detector else ["training", "inference"]:
        model.train(mode == "training")
        profile = pt.profile(model, args, kwargs, mode=mode, device="cpu", repeats=1, warmup=0)
        graph = profile.graph
        # A slow device and a pin put the best cut inside, somewhere else for each model.
        inner = random.Random(name + mode).choice(graph.nodes[: len(graph.nodes) * 3 // 4])
        pin = {inner.name: "device"}
        plan = pt.plan(profile.scaled(1000), profile, pt.Link("1Gbps"), pin=pin)
        halves = split_quietly(model, args, kwargs, at=plan)
        assert_same_step(model, halves, *other, tolerance=1e-4)
    return len(graph.nodes), graph.notes
