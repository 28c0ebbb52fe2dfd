"""Audio, multimodal and segmentation models from transformers, small and with random weights."""

import torch
import transformers as hf
from serving import own_loss, served

from ampcheck import Case

hf.logging.set_verbosity_error()
AMPCHECK = {"steps": 16, "batch_size": 80, "total_steps": 50_000}
SMALL = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 4}
WAVES = SMALL | {"conv_dim": (32, 32), "conv_stride": (5, 4), "conv_kernel": (10, 8)}
WAVES |= {"num_conv_pos_embeddings": 16, "num_conv_pos_embedding_groups": 4, "vocab_size": 16}
WHISPER = {"d_model": 64, "encoder_layers": 2, "decoder_layers": 2, "max_source_positions": 32}
WHISPER |= {"encoder_attention_heads": 4, "decoder_attention_heads": 4, "vocab_size": 64}
WHISPER |= {"encoder_ffn_dim": 128, "decoder_ffn_dim": 128, "decoder_start_token_id": 1}
WHISPER |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
PATCHES = SMALL | {"image_size": 32, "patch_size": 8}


def case(name, make_model, make_batch):
    return Case(
        name=name,
        make_model=lambda: make_model().train(),
        make_data=lambda: [make_batch() for _ in range(4)],
        compute_loss=own_loss,
        compute_outputs=served,
    )


CASES = [
    case(
        "wav2vec2_ctc",
        lambda: hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(**WAVES)),
        lambda: {"input_values": torch.randn(4, 800), "labels": torch.randint(1, 16, (4, 6))},
    ),
    case(
        "whisper",
        lambda: hf.WhisperForConditionalGeneration(hf.WhisperConfig(**WHISPER)),
        lambda: {"input_features": torch.randn(4, 80, 64), "labels": torch.randint(3, 64, (4, 8))},
    ),
    case(
        "audio_spectrogram_transformer",
        lambda: hf.ASTForAudioClassification(hf.ASTConfig(**SMALL, max_length=48, num_mel_bins=32)),
        lambda: {"input_values": torch.randn(4, 48, 32), "labels": torch.randint(2, (4,))},
    ),
    case(
        "clip",
        lambda: hf.CLIPModel(
            hf.CLIPConfig(text_config=SMALL | {"vocab_size": 64}, vision_config=PATCHES)
        ),
        lambda: {
            "input_ids": torch.randint(64, (8, 8)),
            "pixel_values": torch.randn(8, 3, 32, 32),
            "return_loss": True,
        },
    ),
    case(
        "masked_autoencoder",
        lambda: hf.ViTMAEForPreTraining(
            hf.ViTMAEConfig(**PATCHES, **{f"decoder_{name}": size for name, size in SMALL.items()})
        ),
        lambda: {"pixel_values": torch.randn(4, 3, 32, 32)},
    ),
    case(
        "segformer",
        lambda: hf.SegformerForSemanticSegmentation(
            hf.SegformerConfig(
                depths=[1] * 4, hidden_sizes=[16, 16, 40, 64], decoder_hidden_size=32
            )
        ),
        lambda: {
            "pixel_values": torch.randn(2, 3, 64, 64),
            "labels": torch.randint(2, (2, 64, 64)),
        },
    ),
]
