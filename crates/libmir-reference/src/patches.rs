//! The way into a vision tower's layers.

use libmir_models::{Image, MatrixSpec, PixelLayout, PositionTables, VisionSpec};

use crate::{ReferenceModel, Result, math};

/// A patch's column and row.
pub(crate) type Cell = [usize; 2];

impl ReferenceModel {
    /// A row for each of the `cells`, of which there are `sides` across and down.
    pub(crate) fn embed_patches(
        &self,
        spec: &VisionSpec,
        image: &Image,
        cells: &[Cell],
        sides: Cell,
    ) -> Result<Vec<f32>> {
        let patches: Vec<_> = cells.iter().flat_map(|&cell| flatten(spec, image, cell)).collect();
        let mut embedded = self.project(&patches, &spec.patch_projection)?;
        let mut position = vec![0.0; spec.hidden_size];
        for (row, &cell) in embedded.chunks_mut(spec.hidden_size).zip(cells) {
            for (table, index, weight) in position_rows(&spec.positions, cell, sides) {
                self.checkpoint.matrix(table)?.read_f32(
                    index..index + 1,
                    0..row.len(),
                    &mut position,
                )?;
                math::add_scaled(row, &position, weight);
            }
        }
        Ok(embedded)
    }
}

fn flatten(spec: &VisionSpec, image: &Image, [column, row]: Cell) -> impl Iterator<Item = f32> {
    let (size, PixelLayout { frames, is_planar, means, deviations, .. }) =
        (spec.patch_size, spec.pixels);
    let plane = frames * size * size;
    (0..3 * plane).map(move |index| {
        let (channel, pixel) =
            if is_planar { (index / plane, index) } else { (index % 3, index / 3) };
        let (x, y) = (column * size + pixel % size, row * size + pixel / size % size);
        let byte = image.pixels()[3 * (y * image.width() + x) + channel];
        (f32::from(byte) / 255.0 - means[channel]) / deviations[channel]
    })
}

/// The rows whose weighted sum embeds a patch's place.
fn position_rows(
    tables: &PositionTables,
    cell: Cell,
    sides: Cell,
) -> Vec<(&MatrixSpec, usize, f32)> {
    let table = match tables {
        PositionTables::Axes([across, down]) => {
            return vec![(across, cell[0], 1.0), (down, cell[1], 1.0)];
        }
        PositionTables::Square(table) => table,
    };
    let side = table.rows.isqrt();
    let [across, down] = [0, 1].map(|axis| {
        let place = (cell[axis] * (side - 1)) as f32 / (sides[axis] - 1).max(1) as f32;
        [(place as usize, 1.0 - place.fract()), ((place as usize + 1).min(side - 1), place.fract())]
    });
    let corners = down
        .into_iter()
        .flat_map(|(y, part)| across.map(|(x, share)| (table, y * side + x, part * share)));
    corners.collect()
}
