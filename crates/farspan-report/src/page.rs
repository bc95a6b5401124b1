//! The frame, and the parts that all pages are made of.

use maud::{DOCTYPE, Html, ToHtml, html};

/// Even a mistake in escaping could then send nothing anywhere.
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'";

/// A whole page. `kind` and `byline` go above and below the title.
pub fn page(kind: &str, title: &str, byline: Html, body: Html) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy" content=(POLICY);
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (title) " · Farspan" }
                style { (Html::from_already_escaped_const(include_str!("page.css"))) }
            }
            body {
                header {
                    p.kind { "Farspan " (kind) }
                    h1 { (title) }
                    p.byline { (byline) }
                }
                (body)
                footer { "Written by Farspan " (env!("CARGO_PKG_VERSION")) }
            }
        }
    };
    page.into_string()
}

/// A headline figure.
pub fn tile(label: &str, value: impl ToHtml, note: impl ToHtml) -> Html {
    html! { div.tile { span { (label) } strong { (value) } span { (note) } } }
}

/// A titled box, with a line that says how to read it.
pub fn card(title: &str, note: impl ToHtml, body: Html) -> Html {
    html! { section.card { h2 { (title) } p.note { (note) } (body) } }
}

/// A table whose rows are `tr` elements. A long one scrolls.
pub fn table(headings: &[&str], rows: impl IntoIterator<Item = Html>) -> Html {
    html! {
        div.scroll {
            table {
                thead { tr { @for heading in headings { th { (heading) } } } }
                tbody { @for row in rows { (row) } }
            }
        }
    }
}

/// A bar that is filled to `share`, in the colour of the series with this number.
pub fn bar(share: f64, series: usize) -> Html {
    let width = format!("width:{:.1}%", share.clamp(0.0, 1.0) * 100.0);
    html! { span.bar.(colour(series)) { i style=(width) {} } }
}

/// The class that gives a series its colour.
pub fn colour(series: usize) -> String {
    format!("series-{}", series % 6)
}

/// A whole number with its thousands set apart.
pub fn thousands(number: u64) -> String {
    match number {
        ..1000 => number.to_string(),
        _ => format!("{},{:03}", thousands(number / 1000), number % 1000),
    }
}

/// A measurement, to about three figures.
pub fn figure(value: f64) -> String {
    if value >= 99.95 || value == 0.0 {
        return thousands(value.round() as u64);
    }
    let decimals = [9.995, 0.9995, 0.09995, 0.009995].iter().take_while(|&&least| value < least);
    format!("{value:.*}", decimals.count() + 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_keep_three_digits() {
        let shown = [0.0, 0.00431, 0.5, 9.999, 21.34, 1234567.8].map(figure);
        assert_eq!(shown, ["0", "0.00431", "0.500", "10.0", "21.3", "1,234,568"]);
    }
}
