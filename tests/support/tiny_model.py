from itertools import pairwise

from support.real_stack import MODEL


def save_tiny_model(folder, seed=0, architecture="Llama", reflex=(), **shape):
    """Random weights, large enough that every token's output depends on the cache.

    `reflex` is two new tokens: after the first, the model says the second and stops.
    """
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.add_tokens(list(reflex))
    small = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = getattr(transformers, f"{architecture}Config")(
        **small | shape,
        num_key_value_heads=2,
        vocab_size=len(tokenizer),
        max_position_embeddings=16384,
        initializer_range=0.1,
    )
    torch.manual_seed(seed)
    model = getattr(transformers, f"{architecture}ForCausalLM")(config).requires_grad_(False)
    for axis, pair in enumerate(pairwise([*reflex, tokenizer.eos_token])):
        heard, said = tokenizer.convert_tokens_to_ids(list(pair))
        model.get_input_embeddings().weight[heard, axis] = 1e4
        model.get_output_embeddings().weight[said, axis] = 2
    model.to(torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
