use std::sync::Arc;

use mircuda::{DeviceBuffer, Stream};
use mircuda_ops::{AdapterWeights, GatedActivation, Linear, LinearInput, LinearOutput, Weight};

use crate::Result;

/// A weight with the kernels that multiply by it.
#[derive(Debug)]
pub(crate) struct Product {
    pub linear: Linear,
    pub weight: Arc<Weight>,
}

/// What the model's adapters add to a projection.
#[derive(Debug)]
pub(crate) struct Adaptation {
    pub weights: AdapterWeights,
    /// That of gate and up, whose products then leave them side by side.
    pub activation: Option<GatedActivation>,
}

/// The projections of one input. They are one product, unless their encodings differ.
#[derive(Debug)]
pub(crate) struct Projection {
    pub products: Vec<Product>,
    pub adapters: Option<Adaptation>,
    pub input_features: usize,
    pub output_features: usize,
}

impl Projection {
    /// Adapters take an input that has been normed.
    pub fn fuses_norm(&self, rows: usize) -> bool {
        self.adapters.is_none()
            && self.products.iter().all(|Product { linear, weight }| {
                linear.fuses_norm(rows) || linear.rounds_input(weight, rows)
            })
    }

    /// The weight of its first product, if that begins by rounding so many rows.
    pub fn rounds_for(&self, rows: usize) -> Option<&Weight> {
        let Product { linear, weight } = self.products.first()?;
        (self.fuses_norm(rows) && linear.rounds_input(weight, rows)).then_some(weight)
    }

    /// Its products, as they are launched for so many `rows`. For one, a small last product goes first: the others run
    /// beside it, and the next kernel can start beside them. Large ones leave no room for that. A gate, too, must follow
    /// the up projection whose output it changes.
    pub fn in_order(&self, rows: usize) -> impl Iterator<Item = &Product> {
        let layouts = || self.products.iter().map(|it| it.weight.layout());
        let bytes = || layouts().map(|it| it.bytes());
        let moves_last = rows == 1
            && bytes().next_back() == bytes().min()
            && self.products.iter().all(|it| it.linear.is_small())
            && layouts().map(|it| it.output_features()).sum::<usize>() == self.output_features;
        let (others, last) = self.products.split_at(self.products.len() - usize::from(moves_last));
        last.iter().chain(others)
    }

    pub fn execute<Out: LinearOutput>(
        &self,
        stream: &Stream,
        input: LinearInput,
        output: &mut DeviceBuffer<Out>,
    ) -> Result<()> {
        for Product { linear, weight } in self.in_order(input.values.len() / self.input_features) {
            let part = LinearInput::new(input.values, input.scratch).with_norm(input.norm);
            linear.execute_with(stream, part, weight, output)?;
        }
        Ok(())
    }
}
