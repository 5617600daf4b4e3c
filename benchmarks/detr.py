"""DETR with open height and width, exported in a virtual environment of its own.

Its backbone needs timm, and so a torchvision that was built for the installed torch. Run as a
script, in that environment, this file writes the model.
"""

import subprocess
import sys
import venv
from pathlib import Path

_REQUIREMENTS = ("torch==2.14.1", "torchvision==0.29.1", "timm", "transformers", "onnxscript")


def export(environment: Path, path: Path) -> None:
    python = environment / "bin" / "python"
    if not (environment / "bin" / "pip").exists():
        venv.create(environment, with_pip=True, symlinks=True)
    pip = [python, "-I", "-m", "pip", "install", "--quiet", "--no-compile"]
    subprocess.run([*pip, *_REQUIREMENTS], check=True)
    subprocess.run([python, "-I", __file__, path], check=True)


def _write(path: str) -> None:
    import torch
    import transformers

    class Detector(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = transformers.DetrForObjectDetection.from_pretrained(
                "facebook/detr-resnet-50"
            )

        def forward(self, pixel_values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            result = self.model(pixel_values)
            return result.logits, result.pred_boxes

    torch.onnx.export(
        Detector().eval(),
        (torch.zeros(2, 3, 160, 224),),
        path,
        input_names=["pixel_values"],
        output_names=["logits", "pred_boxes"],
        dynamic_shapes=({0: "batch", 2: "height", 3: "width"},),
        verbose=False,
    )


if __name__ == "__main__":
    _write(sys.argv[1])
