//! Delimited text whose columns are found by name: price lists, memory tables and `sacct` output.

use csv::{ReaderBuilder, StringRecord};

use crate::error::{Location, Result};
use crate::source::Source;

/// A space comes last: it also occurs inside the cells of other tables.
const DELIMITERS: [char; 5] = ['|', '\t', ';', ',', ' '];

/// How far down the header may be, below titles and notes.
const HEADER_WITHIN: usize = 50;

/// A table whose header has been found.
pub(crate) struct Table<'a> {
    source: &'a Source,
    /// The text below the header.
    body: &'a str,
    header_line: usize,
    pub delimiter: char,
    /// Column names in lower case, letters and digits only.
    pub columns: Vec<String>,
}

/// One row of a [`Table`].
pub(crate) struct Row<'a> {
    table: &'a Table<'a>,
    record: &'a StringRecord,
}

impl<'a> Table<'a> {
    /// The table below the first line whose column names satisfy `is_header`.
    pub fn find(source: &'a Source, is_header: impl Fn(&Self) -> bool) -> Option<Self> {
        let mut end = 0;
        for (header_line, line) in (1..=HEADER_WITHIN).zip(source.text.split_inclusive('\n')) {
            end += line.len();
            for delimiter in DELIMITERS.into_iter().filter(|&delimiter| line.contains(delimiter)) {
                let with = |columns| Self {
                    source,
                    body: &source.text[end..],
                    header_line,
                    delimiter,
                    columns,
                };
                // A reader is slow to make, and most lines plainly lack the names.
                let mut record = StringRecord::new();
                if is_header(&with(line.split(delimiter).map(simplify).collect()))
                    && read(&mut reader(line, delimiter), &mut record, delimiter).is_ok()
                    && let table = with(record.iter().map(simplify).collect())
                    && is_header(&table)
                {
                    return Some(table);
                }
            }
        }
        None
    }

    /// The first of `names` that is a column.
    pub fn column(&self, names: &[&str]) -> Option<usize> {
        names.iter().find_map(|name| self.columns.iter().position(|column| column == name))
    }

    pub fn header(&self) -> Location {
        self.source.at(self.header_line)
    }

    /// Visits every row but blank ones, comments and repeats of the header.
    pub fn for_each(&self, mut visit: impl FnMut(&Row) -> Result<()>) -> Result<()> {
        let mut rows = reader(self.body, self.delimiter);
        let mut record = StringRecord::new();
        while read(&mut rows, &mut record, self.delimiter)
            .map_err(|cause| self.header().error(cause))?
        {
            let row = Row { table: self, record: &record };
            let blank = record.iter().all(|cell| cell.trim().is_empty());
            let names = record.iter().zip(&self.columns);
            let header = || names.clone().all(|(cell, name)| letters(cell).eq(name.chars()));
            // A spreadsheet's errors, such as #N/A and #REF!, are not comments.
            let error =
                |cell: &str| cell == "#N/A" || (cell.ends_with(['!', '?']) && !cell.contains(' '));
            let comment = row.cell(0).starts_with('#') && !error(row.cell(0));
            if !blank && !comment && !header() {
                visit(&row)?;
            }
        }
        Ok(())
    }
}

impl Row<'_> {
    pub fn cell(&self, column: usize) -> &str {
        let cell = self.record.get(column).unwrap_or_default().trim();
        // Between bars, the reader leaves quotes alone.
        cell.strip_circumfix('"', '"').unwrap_or(cell)
    }

    /// Whether the row has cells beyond the header's, as when a cell holds the delimiter.
    pub fn overflows(&self) -> bool {
        self.record.iter().skip(self.table.columns.len()).any(|cell| !cell.trim().is_empty())
    }

    pub fn width(&self) -> usize {
        self.record.len()
    }

    pub fn at(&self) -> Location {
        // A record's position is where the one before it ended, above any blank lines.
        let (byte, line) = self.record.position().map_or((0, 1), |at| (at.byte(), at.line()));
        let breaks =
            self.table.body.bytes().skip(byte as usize).take_while(|b| b"\r\n".contains(b));
        let skipped = breaks.filter(|&b| b == b'\n').count();
        self.table.source.at(self.table.header_line + line as usize + skipped)
    }
}

fn reader(text: &str, delimiter: char) -> csv::Reader<&[u8]> {
    ReaderBuilder::new()
        .has_headers(false)
        .flexible(true)
        .delimiter(delimiter as u8)
        .quoting(delimiter != '|') // sacct never quotes, and a job's name may start with a quote
        .from_reader(text.as_bytes())
}

fn read(
    rows: &mut csv::Reader<&[u8]>,
    record: &mut StringRecord,
    delimiter: char,
) -> csv::Result<bool> {
    let found = rows.read_record(record)?;
    if delimiter == ' ' {
        let mut words: StringRecord = record.iter().filter(|cell| !cell.is_empty()).collect();
        words.set_position(record.position().cloned());
        *record = words;
    }
    Ok(found)
}

fn letters(name: &str) -> impl Iterator<Item = char> {
    name.chars().filter(char::is_ascii_alphanumeric).map(|c| c.to_ascii_lowercase())
}

fn simplify(name: &str) -> String {
    letters(name).collect()
}
