//! Quantities over time, as lines.

use maud::{Html, html};

use crate::page::{colour, figure, thousands};

/// The plot, and the room for labels to its left and beneath it.
const WIDTH: f64 = 460.0;
const HEIGHT: f64 = 150.0;
const LEFT: f64 = 48.0;
const BELOW: f64 = 24.0;

/// Round values from zero, about four of them, of which the last is at least `most`.
fn ticks(most: f64) -> Vec<f64> {
    let powers = std::iter::successors(Some(0.001), |power| Some(power * 10.0)).take(24);
    let mut steps = powers.flat_map(|power| [power, 2.0 * power, 5.0 * power]);
    let most = if most > 0.0 { most } else { 1.0 };
    let step = steps.find(|step| step * 5.0 >= most).unwrap_or(most);
    (0..=(most / step).ceil() as u32).map(|count| f64::from(count) * step).collect()
}

fn label(tick: f64) -> String {
    if tick >= 100.0 { thousands(tick as u64) } else { ((tick * 1e3).round() / 1e3).to_string() }
}

/// One line for each of `series`, whose values are `step` seconds apart.
pub fn lines(name: &str, step: f64, series: &[&[f64]]) -> Html {
    let values = series.iter().flat_map(|values| values.iter().copied());
    let heights = ticks(values.fold(0.0, f64::max));
    let span = step * series.iter().map(|values| values.len()).max().unwrap_or(1) as f64;
    let units = [(86_400.0, "d"), (3600.0, "h"), (60.0, "min")];
    let (unit, symbol) = units.into_iter().find(|unit| span >= 4.0 * unit.0).unwrap_or((1.0, "s"));
    let x = |seconds: f64| format!("{:.1}", seconds / span * WIDTH);
    let y = |value: f64| format!("{:.1}", HEIGHT * (1.0 - value / heights[heights.len() - 1]));
    let points = |values: &[f64]| -> String {
        let point = |(at, &value)| format!("{},{} ", x((at as f64 + 0.5) * step), y(value));
        values.iter().enumerate().map(point).collect()
    };
    let frame = format!("-{LEFT} -8 {} {}", WIDTH + LEFT + 20.0, HEIGHT + BELOW + 8.0);
    html! {
        svg.chart viewBox=(frame) role="img" aria-label=(name) {
            @for &tick in &heights {
                line x2=(WIDTH) y1=(y(tick)) y2=(y(tick)) {}
                text x="-8" y=(y(tick)) dy="4" text-anchor="end" { (label(tick)) }
            }
            @for tick in ticks(span / unit).into_iter().filter(|tick| tick * unit <= span) {
                text x=(x(tick * unit)) y=(HEIGHT + 18.0) text-anchor="middle" {
                    (label(tick)) " " (symbol)
                }
            }
            @for (number, values) in series.iter().enumerate() {
                polyline.(colour(number)) points=(points(values)) {
                    title { "at most " (figure(values.iter().copied().fold(0.0, f64::max))) }
                }
            }
        }
    }
}
