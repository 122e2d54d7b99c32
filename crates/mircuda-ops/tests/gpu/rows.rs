use mircuda::bf16;
use mircuda_ops::{
    Embedding, EmbeddingOperands, NO_TOKEN, RmsNorm, Rope, RopeSpec, TokenRecord, Weight,
    read_bandwidth,
};

use crate::support::{
    BF16_ROUNDING, HostNorm, assert_close, assert_refused, frequencies, gpus, random, rotate,
    rounded,
};

#[test]
#[ignore = "needs a GPU"]
fn norms_match() {
    for gpu in gpus() {
        let norm = RmsNorm::compile(&gpu.compiler).unwrap();
        for (rows, features, misalignment) in
            [(1, 4096, 0), (3, 5377, 0), (70_000, 8, 0), (5, 576, 3)]
        {
            let (host, values) = (HostNorm::new(1, features), random(2, rows * features, 300.0));
            let (input, weight) = (gpu.guarded_at(&values, misalignment).buffer, host.upload(&gpu));
            let (mut output, expected) = (gpu.output(values.len()), host.apply(&values));
            norm.execute(&gpu.stream, &input, &weight, &mut output.buffer).unwrap();
            assert_close(&gpu.read(&output), &expected, features, BF16_ROUNDING, features);
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn rotation_matches_far_into_a_context() {
    let positions = [0, 1, 4097, 131_071, 1_000_000];
    for gpu in gpus() {
        for (heads, size, pairs) in [(3, 64, 32), (11, 80, 10), (2, 512, 256), (1, 6, 3)] {
            let spec = RopeSpec::new(heads, size, frequencies(pairs)).unwrap().with_amplitude(1.25);
            let rope = Rope::prepare(&gpu.compiler, &gpu.pool, &gpu.stream, &spec).unwrap();
            let mut values = random(1, positions.len() * heads * size, 1.0);
            let mut output = gpu.output(values.len());
            rope.execute(
                &gpu.stream,
                &gpu.input(&values),
                &gpu.upload(&positions),
                &mut output.buffer,
            )
            .unwrap();
            for (index, head) in values.chunks_mut(size).enumerate() {
                rotate(head, positions[index / heads] as usize, &frequencies(pairs), 1.25);
            }
            assert_close(&gpu.read(&output), &values, size, BF16_ROUNDING, size);
        }
    }
    assert_refused(RopeSpec::new(1, 64, frequencies(33)), "at most 32");
}

#[test]
#[ignore = "needs a GPU"]
fn embedding_follows_sampled_tokens_and_reports_unknown_ones() {
    for (gpu, features) in
        gpus().flat_map(|gpu| [576, 2061].map(move |features| (gpu.clone(), features)))
    {
        let values = random(1, 50 * features, 1.0);
        let table = &Weight::from_bf16(&gpu.stream, gpu.input(&values), 50, features).unwrap();
        let (embedding, sampled) =
            (Embedding::compile(&gpu.compiler).unwrap(), gpu.upload(&[NO_TOKEN, 7]));
        let mut token_ids = gpu.upload(&[99; 5]);
        let mut embed = |tokens: &[u32], slots: &[u32]| {
            let mut output = gpu.guarded::<bf16>(&vec![0.0; tokens.len() * features]);
            let (tokens, sampled) = (&gpu.upload(tokens), Some(&sampled));
            let mut operands = EmbeddingOperands {
                tokens,
                sampled,
                record: Some(TokenRecord { slots: &gpu.upload(slots), token_ids: &mut token_ids }),
                table,
                scale: 1.5,
                output: &mut output.buffer,
            };
            embedding.execute(&gpu.stream, &mut operands).unwrap();
            output
        };

        embed(&[3, 50], &[1, u32::MAX]);
        assert_refused(gpu.stream.synchronize(), "50");
        let tokens = [49, Embedding::sampled(1), 0, Embedding::sampled(0)];
        let rows = gpu.read(&embed(&tokens, &[4, 0, 5, 3]));
        assert_eq!(gpu.stream.read(&token_ids).unwrap(), [7, 3, 99, NO_TOKEN, 49]);
        let expected =
            [49, 7, 0].into_iter().flat_map(|token| &values[token * features..][..features]);
        assert!(
            expected.map(|value| rounded(value * 1.5)).eq(rows[..3 * features].iter().copied())
        );
        assert!(rows[3 * features..].iter().all(|value| value.is_nan()));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_plain_read_passes_its_checksum() {
    for gpu in gpus() {
        let measure = |bytes| read_bandwidth(&gpu.compiler, &gpu.pool, &gpu.stream, bytes);
        assert!(measure(1_000_003).unwrap().is_normal());
        assert_refused(measure(0), "at least 16 bytes");
    }
}
