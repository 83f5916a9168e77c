"""Fills a folder with the published networks that `check.py` runs. Files that are there are kept.

    python fetch.py FOLDER

Needs huggingface_hub, torch, torchvision, timm, transformers and onnxscript, but not ortgrad.
"""

import shutil
import sys
from pathlib import Path

import torch
import transformers
from huggingface_hub import hf_hub_download
from torchvision.ops import box_convert, generalized_box_iou_loss

DOWNLOADS = {
    "minilm": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "minilm_quantized": ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
    "piper": ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
}
BATCH = 2


class GiouLoss(torch.nn.Module):
    """The generalised IoU loss between DETR's boxes and those that its queries should find."""

    def forward(self, pred_boxes: torch.Tensor, boxes: torch.Tensor) -> torch.Tensor:
        found, wanted = (box_convert(each, "cxcywh", "xyxy") for each in (pred_boxes, boxes))
        return generalized_box_iou_loss(found, wanted, reduction="mean")


def export_dinov2(path: Path) -> None:
    # The picture is not of the size that it was trained on, so the position table is resized.
    model = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
    torch.onnx.export(model.eval(), (torch.randn(BATCH, 3, 56, 70),), path)


def export_detr(path: Path) -> None:
    model = transformers.AutoModelForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    names = ["logits", "pred_boxes"]
    torch.onnx.export(model.eval(), (torch.randn(BATCH, 3, 64, 96),), path, output_names=names)


def export_giou(path: Path) -> None:
    boxes = (torch.rand(BATCH, 100, 4), torch.rand(BATCH, 100, 4))
    torch.onnx.export(GiouLoss().eval(), boxes, path, output_names=["loss"])


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, (repository, file) in DOWNLOADS.items():
        if not (path := folder / f"{name}.onnx").exists():
            shutil.copyfile(hf_hub_download(repository, file), path)
    for name, export in {"dinov2": export_dinov2, "detr": export_detr, "giou": export_giou}.items():
        if not (path := folder / f"{name}.onnx").exists():
            export(path)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
