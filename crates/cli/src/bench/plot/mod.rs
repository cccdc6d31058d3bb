//! `--plot`: draws this run and saved ones into an SVG file.

mod axis;
mod chart;
mod saved;
mod svg;

use std::fs::Permissions;
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use allring_trial::Failure;
use chart::{Chart, Curve};
use saved::Run;
use tempfile::NamedTempFile;

use super::{Arguments, Report};

pub(super) struct Plot {
    file: PathBuf,
    saved: Vec<Curve>,
}

impl Plot {
    /// Reads the saved runs and tries the folder, so that mistakes show before anything is timed.
    pub(super) fn prepare(arguments: &Arguments) -> Result<Option<Self>, Failure> {
        let Some(file) = &arguments.plot else { return Ok(None) };
        if !file.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("svg")) {
            return Err(format!("--plot {}: the name must end in .svg", file.display()).into());
        }
        // A symbolic link stays one.
        let file = file.canonicalize().unwrap_or_else(|_| file.clone());
        let mut plot = Self { file, saved: Vec::new() };
        plot.draft().map_err(|error| plot.unwritable(&error))?;
        for path in &arguments.overlay {
            let curves =
                Run::read(path).and_then(|run| run.curves(&label(path, &arguments.overlay)));
            plot.saved
                .extend(curves.map_err(|why| format!("--overlay {}: {why}", path.display()))?);
        }
        let timed = if arguments.times_anything() { arguments.reductions()?.len() } else { 0 };
        let (curves, most) = (timed + plot.saved.len(), svg::MOST_CURVES);
        if curves > most {
            let why = "each run has one for each type and operator";
            return Err(format!("a plot takes {most} curves, not {curves}: {why}").into());
        }
        Ok(Some(plot))
    }

    /// Replaces the file whole, or not at all.
    pub(super) fn write(&self, timed: Option<&Report>) -> Result<(), Failure> {
        let mut curves = Vec::new();
        if let Some(report) = timed {
            let own = Run::parse(&serde_json::to_string(report)?)?.curves("this run");
            curves = own.map_err(|why| format!("cannot plot this run: {why}"))?;
        }
        curves.extend(self.saved.iter().cloned());
        let replace = || {
            let mut draft = self.draft()?;
            draft.write_all(svg::draw(&Chart::new(curves)).as_bytes())?;
            draft.as_file().sync_all()?;
            draft.persist(&self.file).map(drop).map_err(io::Error::from)
        };
        replace().map_err(|error| self.unwritable(&error))
    }

    /// An empty file that can take the plot's place.
    fn draft(&self) -> io::Result<NamedTempFile> {
        let permissions = match self.file.metadata() {
            Ok(old) if !old.is_file() => return Err(io::Error::other("it is not a regular file")),
            Ok(old) => old.permissions(),
            Err(_) => Permissions::from_mode(0o666),
        };
        let folder = self.file.parent().unwrap_or(Path::new(""));
        let draft = tempfile::Builder::new().permissions(permissions).tempfile_in(folder);
        // The error's own text names the draft, which would only confuse.
        draft.map_err(|error| error.kind().into())
    }

    fn unwritable(&self, error: &io::Error) -> Failure {
        let why = match error.kind() {
            io::ErrorKind::NotFound => "its folder does not exist".into(),
            _ => error.to_string(),
        };
        format!("--plot {}: cannot write it: {why}", self.file.display()).into()
    }
}

/// A saved run's file name, with its folder if another has the same name.
fn label(path: &Path, all: &[PathBuf]) -> String {
    let namesakes = all.iter().filter(|other| other.file_stem() == path.file_stem()).count();
    match path.file_stem() {
        Some(stem) if namesakes == 1 => stem.to_string_lossy().into_owned(),
        _ => path.with_extension("").to_string_lossy().into_owned(),
    }
}
