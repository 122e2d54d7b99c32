//! Offsets past 2^31 elements, and more rows than a grid's y dimension holds.

use mircuda::bf16;
use mircuda_ops::{Embedding, EmbeddingOperands, Encoding, Epilogue, Linear, Weight};

use crate::attention_host::Shape;
use crate::attention_scene::Scene;
use crate::experts;
use crate::experts_case::Layer;
use crate::support::{BF16_ROUNDING, assert_close, gpus, random};

#[test]
#[ignore = "needs a GPU"]
fn the_last_pages_of_a_huge_cache_work() {
    let shape = Shape::new(2, 2, 128);
    let unused_pages = (1 << 31) / (shape.page_size * 2 * 128) + 1;
    for gpu in gpus() {
        Scene::new(&gpu, shape, &[(1, 40)], unused_pages).check();
        Scene::new(&gpu, shape, &[(20, 40)], unused_pages).check();
    }
}

#[test]
#[ignore = "needs a GPU"]
fn the_last_rows_of_a_huge_weight_work() {
    const COLUMNS: usize = 8192;
    const FEATURES: usize = (1 << 31) / COLUMNS + 8;
    let last = random(1, COLUMNS, 1.0);
    let square: f32 = last.iter().map(|value| value * value).sum();
    for gpu in gpus() {
        let values = gpu.pool.allocate(&gpu.stream, FEATURES * COLUMNS).unwrap();
        gpu.stream
            .copy(&gpu.input(&last), &mut values.view((FEATURES - 1) * COLUMNS..).unwrap())
            .unwrap();
        let table = &Weight::from_bf16(&gpu.stream, values, FEATURES, COLUMNS).unwrap();
        let linear = Linear::compile(&gpu.compiler, table.layout(), Epilogue::new()).unwrap();
        for rows in [1, 9] {
            let (tokens, mut input) =
                (&gpu.upload(&vec![FEATURES as u32 - 1; rows]), gpu.output(rows * COLUMNS));
            let mut lookup = EmbeddingOperands {
                tokens,
                sampled: None,
                record: None,
                table,
                scale: 1.0,
                output: &mut input.buffer,
            };
            Embedding::compile(&gpu.compiler).unwrap().execute(&gpu.stream, &mut lookup).unwrap();
            let mut output = gpu.output::<f32>(rows * FEATURES);
            linear.execute(&gpu.stream, &input.buffer, table, &mut output.buffer).unwrap();
            let expected = [vec![0.0; FEATURES - 1], vec![square]].concat().repeat(rows);
            assert_close(&gpu.read(&output), &expected, FEATURES, 1e-4, rows);
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_product_takes_more_than_65_536_rows() {
    let input = random(1, 70_000 * 8, 1.0);
    let identity: Vec<_> = (0..64).map(|index| f32::from(index % 9 == 0)).collect();
    for gpu in gpus() {
        let weight = Weight::from_bf16(&gpu.stream, gpu.input(&identity), 8, 8).unwrap();
        let linear = Linear::compile(&gpu.compiler, weight.layout(), Epilogue::new()).unwrap();
        let mut output = gpu.output::<bf16>(input.len());
        linear.execute(&gpu.stream, &gpu.input(&input), &weight, &mut output.buffer).unwrap();
        assert_close(&gpu.read(&output), &input, 8, BF16_ROUNDING, "the identity");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn the_last_experts_of_a_huge_bank_work() {
    let layers = [(1, None), (20, None), (1, Some(Encoding::MxFp4)), (20, Some(Encoding::MxFp4))];
    experts::check(layers.map(|(tokens, encoding)| Layer {
        used: 2,
        encoding,
        ..Layer::new(tokens, 2, 1024, 1024, 1056)
    }));
}

#[test]
#[ignore = "needs a GPU"]
fn experts_take_8192_tokens_with_8_selections() {
    experts::check([Layer::new(8192, 8, 128, 64, 64)]);
}
