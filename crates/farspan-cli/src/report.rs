//! `farspan report`.

use std::path::{Path, PathBuf};

use clap::Args;
use farspan_launch::jobs::Jobs;
use farspan_launch::{Context, Error, Result, Settings};
use farspan_report::Report;

use crate::{Done, words};

#[derive(Args)]
pub struct ReportArgs {
    /// A job or a step [default: in a pool, that pool; else the latest job]
    id: Option<String>,
    /// Where to write the page; - is standard output [default: farspan-ID.html]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

pub fn report(args: &ReportArgs) -> Done {
    let jobs = Jobs::new(&Settings::load()?);
    let none = || Err(Error::usage("there is no job to report on yet; `farspan run` starts one"));
    let subject = match &args.id {
        Some(id) => jobs.find(id)?,
        None => jobs.enclosing().map(Ok).or_else(|| jobs.recent(1).pop()).unwrap_or_else(none)?,
    };
    let Report { id, html: page } = farspan_report::job(&jobs, &subject)?;
    let named = || format!("farspan-{}.html", id.replace('/', "_")).into();
    match args.output.clone().unwrap_or_else(named) {
        path if path == Path::new("-") => words::print(&page),
        path => {
            save(&path, &page)?;
            words::print(&format!("{}\n", path.display()))
        }
    }
}

/// Writes a page to the file that was asked for.
pub fn save(path: &Path, page: &str) -> Result<()> {
    std::fs::write(path, page).cannot(|| format!("write {}", path.display()))
}
