"""Makes networks of many families, with random weights. Each gives ten scores for one input."""

import timm
import torch
import torchvision
import transformers

BATCH, SIDE, CLASSES = 3, 96, 10
PICTURE, CLIP, SOUND = (3, SIDE, SIDE), (3, 8, 32, 32), (4000,)

TIMM = """
    cait_xxs24_224 coat_lite_tiny coatnet_pico_rw_224 convit_tiny convnext_atto_rms convnextv2_atto
    cpubone_nano crossvit_tiny_240 cs3darknet_focus_s cspnext_tiny davit_tiny dla46x_c dpn48b
    eca_botnext26ts_256 edgenext_xx_small efficientformer_l1 efficientformerv2_s0 efficientvim_m1
    efficientvit_b0 efficientvit_m0 emo_1m ese_vovnet19b_slim_dw eva02_tiny_patch14_224 fasternet_t0
    fastvit_sa12 focalnet_tiny_srf gcresnext26ts gcvit_xxtiny ghostnetv2_100 gmlp_ti16_224
    hgnetv2_b0 hiera_tiny_224 hrnet_w18_small iformer_t inception_next_atto lambda_resnet26t
    lcnetv2_small legacy_xception levit_conv_128s lowformer_b0 maxvit_pico_rw_256 mixnet_s
    mobilenetv4_hybrid_medium_075 mobileone_s0 mobilevitv2_050 mvitv2_tiny nest_tiny pit_ti_224
    poolformer_s12 pvt_v2_b0 rdnet_tiny repghostnet_050 repvit_m0_9 res2net50_26w_4s resnest14d
    resnetblur18 resnetv2_50d_evos rexnet_100 selecsls42 shvit_s1 skresnet18 starnet_s050
    swiftformer_xs swinv2_cr_tiny_224 test_mambaout test_nfnet test_vit_relpos tf_efficientnetv2_b0
    tiny_vit_5m_224 tinynext_t tresnet_m twins_svt_small visformer_tiny xcit_nano_12_p16_224
""".split()  # noqa: SIM905

TORCHVISION = {
    "deeplabv3_mobilenet_v3_large": ({"weights_backbone": None}, PICTURE),
    "lraspp_mobilenet_v3_large": ({"weights_backbone": None}, PICTURE),
    "mc3_18": ({}, CLIP),
    "r2plus1d_18": ({}, CLIP),
    "shufflenet_v2_x0_5": ({}, PICTURE),
    "squeezenet1_1": ({}, PICTURE),
}

_SMALL = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_SPEECH = _SMALL | {"intermediate_size": 96, "conv_dim": [32] * 7}
_VISION = _SMALL | {"intermediate_size": 96, "image_size": SIDE}
_PYRAMID = {"depths": [1] * 4}
TRANSFORMERS = {
    "CvtModel": ({"depth": [1, 2, 3]}, PICTURE),
    "Data2VecAudioModel": (_SPEECH, SOUND),
    "DPTForDepthEstimation": (
        _VISION
        | {"num_hidden_layers": 4, "backbone_out_indices": [0, 1, 2, 3]}
        | {"neck_hidden_sizes": [16, 32, 48, 64], "fusion_hidden_size": 32},
        PICTURE,
    ),
    "GLPNForDepthEstimation": (_PYRAMID, PICTURE),
    "MobileViTForSemanticSegmentation": ({"output_stride": 16}, (3, 64, 64)),
    "SegformerForSemanticSegmentation": (_PYRAMID, PICTURE),
    "SEWModel": (_SPEECH | {"conv_dim": [32] * 13}, SOUND),
    "Swin2SRForImageSuperResolution": (
        {"embed_dim": 24, "depths": [2], "num_heads": [2], "image_size": 32},
        (3, 32, 32),
    ),
    "TimesformerModel": (_VISION | {"image_size": 48, "num_frames": 8}, (8, 3, 48, 48)),
    "Wav2Vec2ConformerModel": (_SPEECH, SOUND),
    "Wav2Vec2Model": (_SPEECH, SOUND),
    "WavLMModel": (_SPEECH, SOUND),
}
NAMES = [*TIMM, *TORCHVISION, *TRANSFORMERS]


class Scored(torch.nn.Module):
    """Turns every element of a network's first output into scores."""

    def __init__(self, network: torch.nn.Module) -> None:
        super().__init__()
        self.network, self.head = network, torch.nn.LazyLinear(CLASSES)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.network(x)
        return self.head((y if torch.is_tensor(y) else next(iter(y.values()))).flatten(1))


def created(name: str) -> tuple[torch.nn.Module, torch.Tensor]:
    """Returns a network in evaluation mode, and a batch for it."""
    torch.manual_seed(0)
    network, shape = _initial(name)
    x = torch.randn(BATCH, *shape)
    with torch.no_grad():
        network.eval()(x)
        # A branch that is scaled to nothing would be hidden, and the exporter ties equal tensors.
        for weight in network.parameters():
            scale = 0.2 if weight.min() == weight.max() else weight.std() / 100
            weight += scale * torch.rand_like(weight) / (weight[0].numel() if weight.ndim else 1)
        for norm in norms(network):
            norm.train().momentum = 1.0
        network(torch.randn(8, *shape))
    return network.eval(), x


def norms(network: torch.nn.Module) -> list[torch.nn.Module]:
    return [each for each in network.modules() if hasattr(each, "running_mean")]


def _initial(name: str) -> tuple[torch.nn.Module, tuple[int, ...]]:
    if name in TORCHVISION:
        options, shape = TORCHVISION[name]
        return Scored(torchvision.models.get_model(name, **options)), shape
    if name in TRANSFORMERS:
        (options, shape), kind = TRANSFORMERS[name], getattr(transformers, name)
        return Scored(kind(kind.config_class(initializer_range=0.1, **options))), shape
    network = timm.create_model(name, num_classes=CLASSES, exportable=True)
    config = network.pretrained_cfg
    return network, config["input_size"] if config.get("fixed_input_size") else PICTURE
