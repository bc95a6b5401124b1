//! The page of `farspan bench`.

use farspan_plan::counted;
use maud::html;

use crate::page::{bar, card, figure, page, table, tile};

/// One measurement.
#[derive(Debug, Clone, Copy)]
pub struct Figure {
    /// The metric.
    pub name: &'static str,
    /// What was timed.
    pub meaning: &'static str,
    /// The unit: a rate if it ends in `/s`, and otherwise a time.
    pub unit: &'static str,
    /// The result.
    pub value: f64,
}

/// The figures of so many `locales`, the first of which reaches its partner by `route`.
pub fn bench(locales: usize, route: &str, figures: &[Figure]) -> String {
    let mut units = Vec::new();
    for figure in figures {
        units.extend(Some(figure.unit).filter(|unit| !units.contains(unit)));
    }
    let of = |unit| figures.iter().filter(move |figure| figure.unit == unit);
    let group = |(series, &unit): (usize, &&'static str)| {
        let most = of(unit).map(|figure| figure.value).fold(f64::MIN_POSITIVE, f64::max);
        let row = |each: &Figure| {
            html! { tr {
                td.key { code { (each.name) } }
                td.half { (each.meaning) }
                td.number { (figure(each.value)) " " (unit) }
                td.wide { (bar(each.value / most, series)) }
            } }
        };
        let (title, note) = match unit {
            "GB/s" => ("Bandwidth", "Longer is better."),
            _ if unit.ends_with("/s") => ("Rates", "Longer is better."),
            _ => ("Latency", "Shorter is better."),
        };
        card(title, note, table(&[], of(unit).map(row)))
    };
    let body = html! {
        div.tiles {
            @for first in units.iter().filter_map(|&unit| of(unit).next()) {
                (tile(first.name, format!("{} {}", figure(first.value), first.unit), first.meaning))
            }
        }
        @for unit in units.iter().enumerate() { (group(unit)) }
    };
    let title = format!("{} over {route}", counted(locales, "locale"));
    page("benchmark", &title, html! { "Each figure is a median of timed runs." }, body)
}
