//! Lines on logarithmic axes, as SVG.

use std::io::Write;
use std::path::Path;

use anyhow::Result;
use bytesize::ByteSize;
use plotters::prelude::*;
use ringshard::files::Destination;

use super::harness::summary::time;

/// Okabe and Ito's, which the colour-blind can tell apart.
const COLOURS: [RGBColor; 7] = [
    RGBColor(213, 94, 0),
    RGBColor(0, 114, 178),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
    RGBColor(0, 0, 0),
];

#[derive(Clone, Copy, PartialEq)]
pub enum Axis {
    /// The value `n` stands for the slowest one in `n`.
    Percentile,
    /// Nanoseconds.
    Time,
    Bytes,
    /// A multiple of some size.
    Factor,
    BytesPerSecond,
}

impl Axis {
    fn base(self) -> f64 {
        if self == Self::Bytes { 8.0 } else { 10.0 }
    }

    fn label(self, value: f64) -> String {
        match self {
            Self::Percentile => {
                format!("p{:.*}", (value.log10().round() as usize).saturating_sub(2), 100.0 - 100.0 / value)
            }
            Self::Factor => format!("{value:.0}x"),
            Self::Time => time(value).replace(".0 ", " "),
            Self::Bytes => ByteSize(value.round() as u64).to_string().replace(".0 ", " "),
            Self::BytesPerSecond => {
                format!("{}/s", ByteSize(value.round() as u64).display().si()).replace(".0 ", " ")
            }
        }
    }
}

struct Line {
    name: String,
    is_dashed: bool,
    points: Vec<(f64, f64)>,
}

pub struct Plot {
    title: String,
    axes: [Axis; 2],
    lines: Vec<Line>,
}

impl Plot {
    pub fn new(title: String, x: Axis, y: Axis) -> Self {
        Self { title, axes: [x, y], lines: Vec::new() }
    }

    /// Adds a point to the line of this name. Lines whose names agree up to a comma share a colour.
    pub fn add(&mut self, name: &str, is_dashed: bool, point: (f64, f64)) {
        let index = self.lines.iter().position(|line| line.name == name).unwrap_or_else(|| {
            self.lines.push(Line { name: name.into(), is_dashed, points: Vec::new() });
            self.lines.len() - 1
        });
        let points = &mut self.lines[index].points;
        points.insert(points.partition_point(|other| other.0 < point.0), (point.0, point.1.max(1.0)));
    }

    pub fn draw(&self, path: &Path) -> Result<()> {
        let mut svg = String::new();
        self.render(&mut svg)?;
        Ok(Destination::new(path)?.write(|mut file| file.write_all(svg.as_bytes()))?)
    }

    fn render(&self, svg: &mut String) -> Result<()> {
        // Each axis is drawn in exponents, from one whole power to another.
        let [x, y] = self.axes;
        let place = |point: &(f64, f64)| (point.0.log(x.base()), point.1.log(y.base()));
        let span = |pick: fn((f64, f64)) -> f64| {
            let all = || self.lines.iter().flat_map(|line| &line.points).map(place).map(pick);
            let low = all().reduce(f64::min).unwrap_or(0.0).floor();
            low..all().fold(low + 1.0, f64::max).ceil()
        };
        let (across, up) = (span(|point| point.0), span(|point| point.1));
        let ticks = |span: &std::ops::Range<f64>| (span.end - span.start) as usize + 1;
        let label = |axis: Axis, exponent: f64| {
            if exponent.fract() == 0.0 { axis.label(axis.base().powf(exponent)) } else { String::new() }
        };

        let root = SVGBackend::with_string(svg, (960, 480)).into_drawing_area();
        root.fill(&WHITE)?;
        let (area, legend) = root.split_horizontally(690);
        let mut chart = ChartBuilder::on(&area)
            .caption(&self.title, ("sans-serif", 22))
            .margin(24)
            .x_label_area_size(24)
            .y_label_area_size(64)
            .build_cartesian_2d(across.clone(), up.clone())?;
        chart
            .configure_mesh()
            .max_light_lines(0)
            .x_labels(ticks(&across))
            .y_labels(ticks(&up))
            .label_style(("sans-serif", 15))
            .x_label_formatter(&|&exponent| label(x, exponent))
            .y_label_formatter(&|&exponent| label(y, exponent))
            .draw()?;

        let mut families = Vec::new();
        for (Line { name, is_dashed, points }, row) in self.lines.iter().zip(0..) {
            let family = name.split(',').next();
            let index = families.iter().position(|known| *known == family).unwrap_or_else(|| {
                families.push(family);
                families.len() - 1
            });
            let (style, gap) =
                (COLOURS[index % COLOURS.len()].stroke_width(2), if *is_dashed { 4 } else { 0 });
            if *is_dashed {
                chart.draw_series(DashedLineSeries::new(points.iter().map(place), 6, gap, style))?;
            } else {
                chart.draw_series(LineSeries::new(points.iter().map(place), style))?;
            }
            if x == Axis::Bytes {
                chart.draw_series(points.iter().map(|point| Circle::new(place(point), 3, style.filled())))?;
            }
            let height = 64 + 22 * row;
            legend.draw(&plotters::element::DashedPathElement::new(
                [(0, height), (26, height)],
                6,
                gap,
                style,
            ))?;
            legend.draw(&Text::new(name.clone(), (34, height - 6), ("sans-serif", 15)))?;
        }
        Ok(root.present()?)
    }
}
