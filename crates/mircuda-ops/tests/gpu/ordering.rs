//! Work that shares memory is ordered without the caller's help.

use mircuda::{DeviceBuffer, Graph, Stream, bf16};
use mircuda_ops::{Epilogue, Linear, LinearInput, LinearScratch, Weight};

use crate::support::{Gpu, gpus, random};

fn layer(gpu: &Gpu, values: &DeviceBuffer<bf16>, features: usize) -> (Linear, Weight) {
    let columns = values.len() / features;
    let weight =
        Weight::from_bf16(&gpu.stream, values.view(..).unwrap(), features, columns).unwrap();
    (Linear::compile(&gpu.compiler, weight.layout(), Epilogue::new()).unwrap(), weight)
}

#[test]
#[ignore = "needs a GPU"]
fn a_product_waits_for_the_kernel_that_writes_its_weight() {
    const ROWS: usize = 8;
    const WIDTH: usize = 4096;
    let values = random(1, WIDTH * WIDTH, 0.02);
    for gpu in gpus() {
        let stream = &gpu.stream;
        let mut written = gpu.input(&vec![0.0; ROWS * WIDTH]);
        let ((writer, large), (reader, small)) =
            (layer(&gpu, &gpu.input(&values), WIDTH), layer(&gpu, &written, ROWS));
        let (mut input, row) = (gpu.input(&values[..ROWS * WIDTH]), gpu.input(&values[..WIDTH]));
        let (rows, mut outputs) =
            (input.view(..).unwrap(), [0, 1].map(|_| gpu.input(&[0.0; ROWS])));
        let [output, expected] = &mut outputs;
        let result = output.view(..).unwrap();
        let mut both = |stream: &Stream| {
            writer.execute(stream, &rows, &large, &mut written)?;
            reader.execute(stream, &row, &small, output)
        };
        let graph = stream.capture(&mut both).unwrap();
        for seed in 0..8 {
            stream.copy(&gpu.input(&random(seed, ROWS * WIDTH, 1.0)), &mut input).unwrap();
            stream.synchronize().unwrap();
            if seed % 2 == 0 {
                both(stream).unwrap()
            } else {
                graph.launch(stream).unwrap()
            }
            stream.synchronize().unwrap();
            reader.execute(stream, &row, &small, expected).unwrap();
            assert_eq!(stream.read(&result).unwrap(), stream.read(expected).unwrap(), "{seed}");
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn graphs_on_two_streams_take_turns_with_their_scratch() {
    const ROWS: usize = 48;
    const FEATURES: usize = 128;
    const COLUMNS: usize = 16_384;
    const REPEATS: usize = 32;
    for gpu in gpus() {
        let (linear, weight) =
            layer(&gpu, &gpu.input(&random(1, FEATURES * COLUMNS, 0.01)), FEATURES);
        let mut scratch = LinearScratch::new(&gpu.pool, &gpu.stream, ROWS, COLUMNS).unwrap();
        let lanes = [2, 3].map(|seed| {
            let (stream, len) = (Stream::new(gpu.stream.context()).unwrap(), ROWS * FEATURES);
            let input = gpu.input(&random(seed, ROWS * COLUMNS, 1.0));
            let output = gpu.input(&vec![0.0; REPEATS * len]);
            gpu.stream.synchronize().unwrap();
            let graph: Graph = (stream.capture(|stream| {
                (0..REPEATS).try_for_each(|index| {
                    let output = &mut output.view(index * len..(index + 1) * len)?;
                    linear.execute_with(
                        stream,
                        LinearInput::new(&input, &mut scratch),
                        &weight,
                        output,
                    )
                })
            }))
            .unwrap();
            graph.launch(&stream).unwrap();
            (stream.read(&output).unwrap(), stream, graph, output)
        });
        for _ in 0..8 {
            lanes.iter().for_each(|(_, stream, graph, _)| graph.launch(stream).unwrap());
        }
        for (alone, stream, _, output) in &lanes {
            assert!(stream.read(output).unwrap() == *alone);
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn in_a_graph_a_products_output_is_settled_once_another_product_has_followed() {
    let gpu = gpus().next().unwrap();
    let (linear, weight) = layer(&gpu, &gpu.input(&[1.0; 64 * 64]), 64);
    let [input, mut first, mut second] = [0, 1, 2].map(|_| gpu.input(&[1.0; 64]));
    let record = |stream: &Stream| {
        linear.execute(stream, &input, &weight, &mut first)?;
        assert!(!stream.is_settled(&first));
        linear.execute(stream, &input, &weight, &mut second)?;
        assert!(stream.is_settled(&first) && !stream.is_settled(&second));
        linear.execute(stream, &input, &weight, &mut first)?;
        assert!(!stream.is_settled(&first));
        Ok::<_, mircuda_ops::Error>(())
    };
    gpu.stream.capture(record).unwrap();
}
