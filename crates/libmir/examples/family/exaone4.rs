use super::libmir_models::{
    Activation, AttentionSpec, DecoderSpec, FeedForwardSpec, LayerSpec, MatrixSpec, Mixer, MlpSpec,
    ModelFiles, NormSpec, ProjectionSpec, Result, built_in,
};

/// Describes EXAONE 4, and leaves any other model to the library.
pub fn family(files: &ModelFiles) -> Result<DecoderSpec> {
    let config = files.config();
    if config.text("model_type")? != Some("exaone4") {
        return built_in(files);
    }
    if config.text("hidden_act")? != Some("silu") {
        return Err(config.unsupported("hidden_act", "silu"));
    }
    let size = |key| config.required_size(key, 1 << 20);
    let (hidden, width) = (size("hidden_size")?, size("intermediate_size")?);
    let (heads, kv_heads) = (size("num_attention_heads")?, size("num_key_value_heads")?);
    let head_size = config.size("head_dim", 512)?.unwrap_or(hidden / heads);
    let (queries, keys) = (heads * head_size, kv_heads * head_size);
    let epsilon = config.required_positive("rms_norm_eps")?;
    let window = config.size("sliding_window", 1 << 20)?;
    let kinds = config.texts("layer_types")?.unwrap_or_default();

    let mut layers = Vec::new();
    for index in 0..config.required_size("num_hidden_layers", 1 << 10)? {
        let kind = *kinds.get(index).ok_or_else(|| config.invalid("layer_types", "one a layer"))?;
        let name = |module| format!("model.layers.{index}.{module}.weight");
        let linear = |module, shape| ProjectionSpec::new(name(module), shape, false);
        let norm = |module, size| Some(NormSpec::new(name(module), size, epsilon));

        let projections = [
            linear("self_attn.q_proj", [queries, hidden]),
            linear("self_attn.k_proj", [keys, hidden]),
            linear("self_attn.v_proj", [keys, hidden]),
            linear("self_attn.o_proj", [hidden, queries]),
        ];
        let mut attention =
            AttentionSpec::new(projections, head_size, config.rope(kind, head_size)?);
        attention.query_norm = norm("self_attn.q_norm", head_size);
        attention.key_norm = norm("self_attn.k_norm", head_size);
        match kind {
            "sliding_attention" => attention.window = window,
            // Where some layers slide, the others know no positions.
            _ if window.is_some() => attention.rope = attention.rope.unrotated(),
            _ => {}
        }
        let projections = [
            linear("mlp.gate_proj", [width, hidden]),
            linear("mlp.up_proj", [width, hidden]),
            linear("mlp.down_proj", [hidden, width]),
        ];
        let mlp = FeedForwardSpec::Dense(MlpSpec::new(projections, Activation::Silu));

        // Its norms come after each branch, and not before.
        let mut layer = LayerSpec::new(Mixer::Attention(attention), mlp);
        layer.attention_output_norm = norm("post_attention_layernorm", hidden);
        layer.feed_forward_output_norm = norm("post_feedforward_layernorm", hidden);
        layers.push(layer);
    }

    let (table, context) = ([size("vocab_size")?, hidden], size("max_position_embeddings")?);
    let embedding = MatrixSpec::new("model.embed_tokens.weight", table);
    let final_norm = NormSpec::new("model.norm.weight", hidden, epsilon);
    let mut decoder = DecoderSpec::new("exaone4", embedding, layers, final_norm, context);
    if config.flag("tie_word_embeddings")? != Some(true) {
        decoder.head = MatrixSpec::new("lm_head.weight", table);
    }
    Ok(decoder)
}
