from support.real_stack import MODEL


def save_tiny_model(folder, seed=0, architecture="Llama", **shape):
    """Random weights, large enough that every token's output depends on the cache."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    small = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = getattr(transformers, f"{architecture}Config")(
        **small | shape,
        num_key_value_heads=2,
        vocab_size=len(tokenizer),
        max_position_embeddings=16384,
        initializer_range=0.1,
    )
    torch.manual_seed(seed)
    getattr(transformers, f"{architecture}ForCausalLM")(config).to(torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
