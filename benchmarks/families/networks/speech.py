"""Speech: recognition, synthesis and enhancement."""

import torch
import transformers
from torch import Tensor, nn

from benchmarks.families.networks.layers import FirstOutput


def wav2vec2() -> nn.Module:
    """The base model's convolutions over the waveform, and two of its layers."""
    return FirstOutput(
        transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(num_hidden_layers=2))
    )


def conformer() -> nn.Module:
    """Four layers of 256 features, with relative positions and depthwise windows of 31."""
    config = transformers.Wav2Vec2BertConfig(
        hidden_size=256, num_hidden_layers=4, num_attention_heads=4, intermediate_size=1024
    )
    return FirstOutput(transformers.Wav2Vec2BertModel(config))


def hifigan() -> nn.Module:
    """The vocoder at the width of its second version: transposed and dilated convolutions."""
    config = transformers.SpeechT5HifiGanConfig(
        upsample_initial_channel=128, normalize_before=False
    )
    return transformers.SpeechT5HifiGan(config)


class Denoiser(nn.Module):
    """Recurrent layers estimate a gain for each bin of the short-time spectrum."""

    def __init__(self, frame: int = 512, width: int = 256) -> None:
        super().__init__()
        self.frame, bins = frame, frame // 2 + 1
        self.register_buffer("window", torch.hann_window(frame))
        self.enter, self.leave = nn.Linear(bins, width), nn.Linear(width, bins)
        self.recurrent = nn.GRU(width, width, 2, batch_first=True)

    def forward(self, x: Tensor) -> Tensor:
        spectrum = torch.stft(
            x, self.frame, self.frame // 2, window=self.window, return_complex=False
        )
        spectrum = spectrum.transpose(1, 2)
        features = torch.log1p(spectrum.square().sum(3))
        gains = self.leave(self.recurrent(self.enter(features).relu())[0]).sigmoid()
        return spectrum * gains[..., None]


denoiser = Denoiser
