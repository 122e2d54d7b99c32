//! A bar for each cell: our speed as a multiple of vLLM's.

use anyhow::Result;
use itertools::iproduct;
use plotters::coord::Shift;
use plotters::coord::types::RangedCoordf64;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::results::Results;
use super::table::Row;

const SIZE: (u32, u32) = (1080, 420);
const FONT: (&str, u32) = ("sans-serif", 16);
/// The share of a row's width that its bars take.
const GROUP_WIDTH: f64 = 0.84;
/// The room for the legend, as a multiple of a row's width.
const LEGEND_WIDTH: f64 = 1.25;
/// Blues for the decode batches, green for the long context, and oranges for prefill.
const COLOURS: [RGBColor; 7] = [
    RGBColor(8, 69, 148),
    RGBColor(33, 113, 181),
    RGBColor(107, 174, 214),
    RGBColor(189, 215, 231),
    RGBColor(65, 171, 93),
    RGBColor(253, 174, 107),
    RGBColor(217, 95, 14),
];

type Chart<'a, 'b> = ChartContext<'a, SVGBackend<'b>, Cartesian2d<RangedCoordf64, RangedCoordf64>>;

pub fn draw(results: &Results) -> Result<String> {
    let table = results.table;
    let rows =
        Vec::from_iter((0..table.rows.len()).filter(|&row| !table.rows[row].vllm.is_empty()));
    let speedups = iproduct!(&rows, 0..table.columns.len())
        .filter_map(|(&row, column)| results.speedup(row, column));
    let (width, height) = (rows.len().max(1) as f64, speedups.fold(1.0, f64::max) * 1.05);

    let mut svg = String::new();
    {
        let area = SVGBackend::with_string(&mut svg, SIZE).into_drawing_area();
        area.fill(&WHITE)?;
        let mut chart = ChartBuilder::on(&area)
            .caption("Tokens a second, as a multiple of vLLM's", ("sans-serif", 22))
            .margin(12)
            .x_label_area_size(44)
            .y_label_area_size(48)
            .build_cartesian_2d(0.0..width + LEGEND_WIDTH, 0.0..height)?;
        draw_axes(&mut chart)?;
        draw_bars(&mut chart, results, &rows)?;
        chart.draw_series([PathElement::new([(0.0, 1.0), (width, 1.0)], BLACK)])?;
        label_rows(&area, &chart, rows.iter().map(|&row| &table.rows[row]))?;
        area.present()?;
    }
    Ok(svg)
}

fn draw_axes(chart: &mut Chart) -> Result<()> {
    let mut mesh = chart.configure_mesh();
    mesh.disable_x_mesh().x_labels(0).max_light_lines(0).y_labels(6).label_style(FONT);
    Ok(mesh.y_label_formatter(&|multiple| format!("{multiple:.1}×")).draw()?)
}

fn draw_bars<'a, 'b: 'a>(
    chart: &mut Chart<'a, 'b>,
    results: &Results,
    rows: &[usize],
) -> Result<()> {
    let table = results.table;
    let bar_width = GROUP_WIDTH / table.columns.len() as f64;
    for ((index, column), colour) in table.columns.iter().enumerate().zip(COLOURS.iter().cycle()) {
        let bars = rows.iter().enumerate().filter_map(|(place, &row)| {
            let left = place as f64 + (1.0 - GROUP_WIDTH) / 2.0 + index as f64 * bar_width;
            let corners = [(left, 0.0), (left + bar_width, results.speedup(row, index)?)];
            Some(Rectangle::new(corners, colour.filled()))
        });
        chart
            .draw_series(bars)?
            .label(&column.title)
            .legend(|(x, y)| Rectangle::new([(x, y - 6), (x + 12, y + 6)], colour.filled()));
    }
    let mut legend = chart.configure_series_labels();
    legend.position(SeriesLabelPosition::MiddleRight).legend_area_size(18).label_font(FONT);
    Ok(legend.background_style(WHITE).draw()?)
}

fn label_rows<'a>(
    area: &DrawingArea<SVGBackend, Shift>,
    chart: &Chart,
    rows: impl Iterator<Item = &'a Row>,
) -> Result<()> {
    let style = TextStyle::from(FONT).pos(Pos::new(HPos::Center, VPos::Top));
    for (place, row) in rows.enumerate() {
        let (x, y) = chart.backend_coord(&(place as f64 + 0.5, 0.0));
        area.draw_text(&row.model, &style, (x, y + 8))?;
        area.draw_text(&row.weights, &style, (x, y + 26))?;
    }
    Ok(())
}
