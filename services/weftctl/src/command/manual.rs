//! Manual pages, made from the help.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use clap::Args;

use crate::error::{Error, Result};

/// Write a manual page for each command
#[derive(Debug, Args)]
#[command(after_help = "Examples:\n  weftctl manual ~/.local/share/man/man1")]
pub(super) struct Manual {
    /// The folder for the pages
    folder: PathBuf,
}

impl Manual {
    pub(super) fn run(self, root: clap::Command) -> Result<()> {
        let mut root = root.disable_help_subcommand(true);
        root.build();
        let written = fs::create_dir_all(&self.folder).and_then(|()| write(&root, &self.folder));
        written.map_err(|error| {
            Error::Usage(format!("cannot write pages to {}: {error}", self.folder.display()))
        })
    }
}

fn write(command: &clap::Command, folder: &Path) -> io::Result<()> {
    let source = concat!("weft ", env!("CARGO_PKG_VERSION"));
    let (page, mut text) = (clap_mangen::Man::new(command.clone()).source(source), Vec::new());
    page.render(&mut text)?;
    // `.nf` stops roff from joining the examples' lines.
    let text = String::from_utf8_lossy(&text).replace(".SH EXTRA\n", ".SH NOTES\n.nf\n");
    fs::write(folder.join(page.get_filename()), text)?;
    command.get_subcommands().try_for_each(|command| write(command, folder))
}
