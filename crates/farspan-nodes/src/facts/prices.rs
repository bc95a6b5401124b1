//! Hourly prices of machine types, from a table in any one currency.

use std::collections::HashMap;

use super::TYPE_COLUMNS;
use crate::error::{Result, excerpt};
use crate::source::Source;
use crate::table::Table;

const PRICE_COLUMNS: [&str; 6] =
    ["usdperhour", "priceperhour", "hourlyprice", "price", "ondemand", "linuxondemandcost"];

/// Prices by lower-case type name.
pub(super) fn read(source: &Source) -> Result<HashMap<String, f64>> {
    let columns = |table: &Table| {
        let hourly = || table.columns.iter().position(|name| name.contains("hour"));
        table.column(&TYPE_COLUMNS).zip(table.column(&PRICE_COLUMNS).or_else(hourly))
    };
    let table = Table::find(source, |table| columns(table).is_some());
    let Some(((name, price), table)) = table.and_then(|table| Some((columns(&table)?, table)))
    else {
        return Err(source.at(1).error("no header with the columns 'type' and 'price'; add one"));
    };
    let mut prices = HashMap::new();
    table.for_each(|row| {
        if row.overflows() {
            return Err(row.at().error("more cells than the header has; write prices like 0.096"));
        }
        let (name, text) = (row.cell(name), row.cell(price));
        if name.is_empty() || ["", "-", "n/a", "na", "unavailable"].contains(&&*text.to_lowercase())
        {
            return Ok(());
        }
        let price = parse(text).ok_or_else(|| {
            row.at().error(format!(
                "'{}' is not clearly an hourly price; write it like 0.096",
                excerpt(text)
            ))
        })?;
        match prices.insert(name.to_lowercase(), price) {
            Some(other) if other != price => Err(row.at().error(format!(
                "{} costs {price} here and {other} above; keep one region and purchase option",
                excerpt(name)
            ))),
            _ => Ok(()),
        }
    })?;
    if prices.is_empty() {
        return Err(table.header().error("no prices below this header"));
    }
    Ok(prices)
}

fn parse(text: &str) -> Option<f64> {
    let text = text
        .trim_end_matches("hourly")
        .trim_matches(|c: char| "$€£".contains(c) || c.is_whitespace());
    let number = match text.split_once(',') {
        // "3,888" is a price near four or near four thousand.
        Some((whole, fraction)) if whole != "0" && fraction.len() == 3 => return None,
        _ => text.replace(',', "."),
    };
    number.parse().ok().filter(|price| (0.0..1e9).contains(price))
}
