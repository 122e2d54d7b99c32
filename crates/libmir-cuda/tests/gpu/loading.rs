use mircuda_ops::{Embedding, EmbeddingOperands};
use serde_json::json;

use crate::support::{Fixture, backends, blank, read, relative_error, upload};

const COLUMNS: usize = 2048;
/// More than a staging buffer holds, even in 4 bits.
const ROWS: usize = 17_000;

#[test]
#[ignore = "needs a GPU"]
fn a_matrix_of_many_pieces_arrives_row_for_row() {
    let sizes = json!({"hidden_size": COLUMNS, "intermediate_size": ROWS, "num_hidden_layers": 1});
    let name = "model.layers.0.mlp.up_proj.weight";
    let rows = Vec::from_iter((0..ROWS as u32).rev().step_by(191));
    let dense = || Fixture::open("llama").resized(sizes.clone());
    let quantized = |format: &str| dense().quantize(format.parse().unwrap()).unwrap();
    let checkpoints = [dense(), quantized("affine4-g128"), quantized("nvfp4")];
    for backend in backends() {
        let embedding = Embedding::compile(backend.compiler()).unwrap();
        for checkpoint in &checkpoints {
            let table = &backend.load_weight(checkpoint, name).unwrap();
            let (tokens, output) =
                (&upload(&backend, &rows), &mut blank(&backend, rows.len() * COLUMNS));
            let mut operands = EmbeddingOperands {
                tokens,
                sampled: None,
                record: None,
                table,
                scale: 1.0,
                output,
            };
            embedding.execute(backend.stream(), &mut operands).unwrap();

            let (matrix, mut expected) = (checkpoint.tensor(name).unwrap(), [0.0; COLUMNS]);
            for (actual, &row) in read(&backend, output).chunks(COLUMNS).zip(&rows) {
                matrix.read_f32(row as usize..row as usize + 1, 0..COLUMNS, &mut expected).unwrap();
                assert!(relative_error(actual, &expected) < 0.01, "row {row} of {matrix:?}");
            }
        }
    }
}
