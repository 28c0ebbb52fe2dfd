"""Text models from transformers, in small configurations with random weights."""

import torch
import transformers as hf
from serving import own_loss, served

from ampcheck import Case

hf.logging.set_verbosity_error()
AMPCHECK = {"steps": 16, "batch_size": 80, "total_steps": 50_000}
WORDS, LENGTH = 128, 16
SMALL = {
    "vocab_size": WORDS,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
DECODER = SMALL | {"num_key_value_heads": 2, "head_dim": 16}
BART = {"vocab_size": WORDS, "d_model": 64, "encoder_layers": 2, "decoder_layers": 2}
BART |= {"encoder_attention_heads": 4, "decoder_attention_heads": 4}
BART |= {"encoder_ffn_dim": 128, "decoder_ffn_dim": 128}
T5 = {"vocab_size": WORDS, "d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 2, "num_heads": 4}
T5 |= {"decoder_start_token_id": 0}
EXPERTS = {"num_experts_per_tok": 2, "output_router_logits": True}


def sentences():
    """Counting from a random word, padded to different lengths: something to learn."""
    while True:
        words = (torch.randint(WORDS, (8, 1)) + torch.arange(LENGTH)) % (WORDS - 3) + 3
        mask = torch.arange(LENGTH) < torch.randint(LENGTH // 2, LENGTH + 1, (8, 1))
        labels = words.masked_fill(~mask, -100)
        yield {"input_ids": words * mask, "attention_mask": mask.long(), "labels": labels}


def labelled_sentences():
    for batch in sentences():
        yield batch | {"labels": batch["input_ids"][:, 0] % 2}


def case(kind, auto, options, make_data=sentences):
    def make_model():
        return auto.from_config(hf.AutoConfig.for_model(kind, **options)).train()

    return Case(
        name=kind,
        make_model=make_model,
        make_data=make_data,
        compute_loss=own_loss,
        compute_outputs=served,
    )


def classifier(kind, options):
    return case(kind, hf.AutoModelForSequenceClassification, options, labelled_sentences)


CAUSAL, SEQ2SEQ = hf.AutoModelForCausalLM, hf.AutoModelForSeq2SeqLM
CASES = [
    case("bert", hf.AutoModelForMaskedLM, SMALL),
    case("modernbert", hf.AutoModelForMaskedLM, SMALL | {"cls_token_id": 1, "sep_token_id": 2}),
    classifier("roberta", SMALL),
    classifier("albert", SMALL | {"embedding_size": 32}),
    classifier("deberta-v2", SMALL | {"pooler_hidden_size": 64, "relative_attention": True}),
    case("gpt2", CAUSAL, {"vocab_size": WORDS, "n_embd": 64, "n_layer": 2, "n_head": 4}),
    case("gpt_neox", CAUSAL, SMALL),
    case("bloom", CAUSAL, {"vocab_size": WORDS, "hidden_size": 64, "n_layer": 2, "n_head": 4}),
    case("llama", CAUSAL, DECODER),
    case("qwen3", CAUSAL, DECODER),
    case("gemma2", CAUSAL, DECODER),
    case("mixtral", CAUSAL, DECODER | EXPERTS | {"num_local_experts": 4}),
    case("olmoe", CAUSAL, SMALL | EXPERTS | {"num_experts": 4}),
    case("mamba", CAUSAL, {"vocab_size": WORDS, "hidden_size": 32, "num_hidden_layers": 1}),
    case("rwkv", CAUSAL, {"vocab_size": WORDS, "hidden_size": 32, "num_hidden_layers": 2}),
    case("t5", SEQ2SEQ, T5),
    case("bart", SEQ2SEQ, BART),
]
