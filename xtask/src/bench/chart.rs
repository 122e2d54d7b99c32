//! A bar for each cell: our speed as a multiple of vLLM's.

use anyhow::Result;
use itertools::iproduct;
use plotters::coord::Shift;
use plotters::coord::types::RangedCoordf64;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::results::Results;
use super::table::Row;

const SIZE: (u32, u32) = (1440, 460);
const FONT: (&str, u32) = ("sans-serif", 16);
/// The share of a row's width that its bars take.
const GROUP_WIDTH: f64 = 0.84;
/// The room for the legend, as a multiple of a row's width.
const LEGEND_WIDTH: f64 = 1.4;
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
const FLOOR_COLOUR: RGBColor = RGBColor(165, 15, 21);

type Chart<'a, 'b> = ChartContext<'a, SVGBackend<'b>, Cartesian2d<RangedCoordf64, RangedCoordf64>>;

pub fn draw(results: &Results) -> Result<String> {
    let table = results.table;
    let rows = Vec::from_iter(table.main_rows().filter(|row| row.has_vllm()));
    let speedups = iproduct!(&rows, 0..table.columns.len())
        .filter_map(|(row, column)| results.speedup(row, column));
    let highest = speedups.chain(rows.iter().filter_map(|row| floor(row))).fold(1.0, f64::max);
    let (width, height) = (rows.len().max(1) as f64, highest * 1.05);
    let note = table.other_releases().map(|note| format!(" ({note})")).unwrap_or_default();
    let caption = format!("Tokens a second, as a multiple of vLLM {}'s{note}", table.vllm_release);

    let mut svg = String::new();
    {
        let area = SVGBackend::with_string(&mut svg, SIZE).into_drawing_area();
        area.fill(&WHITE)?;
        let mut chart = ChartBuilder::on(&area)
            .caption(caption, ("sans-serif", 22))
            .margin(12)
            .x_label_area_size(44)
            .y_label_area_size(48)
            .build_cartesian_2d(0.0..width + LEGEND_WIDTH, 0.0..height)?;
        draw_axes(&mut chart)?;
        draw_bars(&mut chart, results, &rows)?;
        draw_floors(&mut chart, table.columns.len(), &rows)?;
        chart.draw_series([PathElement::new([(0.0, 1.0), (width, 1.0)], BLACK)])?;
        draw_legend(&mut chart)?;
        label_rows(&area, &chart, &rows)?;
        area.present()?;
    }
    Ok(svg)
}

fn draw_axes(chart: &mut Chart) -> Result<()> {
    let mut mesh = chart.configure_mesh();
    mesh.disable_x_mesh().x_labels(0).max_light_lines(0).y_labels(6).label_style(FONT);
    Ok(mesh.y_label_formatter(&|multiple| format!("{multiple:.1}×")).draw()?)
}

fn draw_bars(chart: &mut Chart, results: &Results, rows: &[&Row]) -> Result<()> {
    let table = results.table;
    for ((index, column), colour) in table.columns.iter().enumerate().zip(COLOURS.iter().cycle()) {
        let bars = rows.iter().enumerate().filter_map(|(place, &row)| {
            let [left, right] = bar_edges(place, index, table.columns.len());
            let corners = [(left, 0.0), (right, results.speedup(row, index)?)];
            Some(Rectangle::new(corners, colour.filled()))
        });
        chart
            .draw_series(bars)?
            .label(column.to_string())
            .legend(|(x, y)| Rectangle::new([(x, y - 6), (x + 12, y + 6)], colour.filled()));
    }
    Ok(())
}

/// A line above the first bar of each row that has a floor.
fn draw_floors(chart: &mut Chart, columns: usize, rows: &[&Row]) -> Result<()> {
    let style = FLOOR_COLOUR.stroke_width(3);
    let marks = rows.iter().enumerate().filter_map(|(place, row)| {
        let height = floor(row)?;
        Some(PathElement::new(bar_edges(place, 0, columns).map(|x| (x, height)), style))
    });
    let legend = move |(x, y)| PathElement::new([(x, y), (x + 12, y)], style);
    chart.draw_series(marks)?.label("floor of decode 1").legend(legend);
    Ok(())
}

/// The floor as a multiple of vLLM's speed.
fn floor(row: &Row) -> Option<f64> {
    Some(row.floor? / row.vllm(0)?)
}

fn bar_edges(place: usize, column: usize, columns: usize) -> [f64; 2] {
    let start = place as f64 + (1.0 - GROUP_WIDTH) / 2.0;
    [column, column + 1].map(|edge| start + GROUP_WIDTH * edge as f64 / columns as f64)
}

fn draw_legend<'a, 'b: 'a>(chart: &mut Chart<'a, 'b>) -> Result<()> {
    let mut legend = chart.configure_series_labels();
    legend.position(SeriesLabelPosition::MiddleRight).legend_area_size(18).label_font(FONT);
    Ok(legend.background_style(WHITE).draw()?)
}

fn label_rows(area: &DrawingArea<SVGBackend, Shift>, chart: &Chart, rows: &[&Row]) -> Result<()> {
    let style = TextStyle::from(FONT).pos(Pos::new(HPos::Center, VPos::Top));
    for (place, row) in rows.iter().enumerate() {
        let (x, y) = chart.backend_coord(&(place as f64 + 0.5, 0.0));
        area.draw_text(&row.model, &style, (x, y + 8))?;
        area.draw_text(&format!("{}{}", row.weights, row.release_mark()), &style, (x, y + 26))?;
    }
    Ok(())
}
