//! Writes responses to standard output, in the form that the user chose.

use std::{
    cell::RefCell,
    io::{self, IsTerminal, Write},
    mem,
    rc::Rc,
};

use serde::Serialize;
use tonic::Streaming;

use crate::{
    error::{Error, Result},
    escape,
    render::value::without_times,
};

tokio::task_local! {
    /// Replaces standard output while a command runs under `--nodes`.
    static CAPTURED: Capture;
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub(crate) enum Output {
    Table,
    Json,
}

impl Output {
    /// Prints a command's one response.
    pub(crate) fn show<T: Serialize>(
        self,
        response: &T,
        render: impl Fn(&T) -> String,
    ) -> Result<()> {
        match self {
            Self::Table => print_rendered(|| render(response)),
            Self::Json if is_captured() => self.show_item(response, render),
            Self::Json => print(escape::json(&serde_json::to_string_pretty(response)?) + "\n"),
        }
    }

    /// Prints one item of a watch, so that a reader can take the stream line by line.
    pub(crate) fn show_item<T: Serialize>(
        self,
        item: &T,
        render: impl Fn(&T) -> String,
    ) -> Result<()> {
        match self {
            Self::Table => print_rendered(|| render(item)),
            Self::Json => print(escape::json(&serde_json::to_string(item)?) + "\n"),
        }
    }

    /// Prints a watch's items as they come, so it returns only with an error. JSON has no heading.
    pub(crate) async fn show_watch<T: Serialize>(
        self,
        mut items: Streaming<T>,
        heading: String,
        render: fn(&T) -> String,
    ) -> Result<()> {
        if self == Self::Table {
            print(heading)?;
        }
        while let Some(item) = items.message().await.map_err(weft_client::Error::from)? {
            self.show_item(&item, render)?;
        }
        Err(weft_client::Error::Disconnected("it ended the watch".to_owned()).into())
    }

    /// Prints the bare `data` of a response, or all of the response as JSON.
    pub(crate) fn show_payload(self, response: &impl Serialize, data: &[u8]) -> Result<()> {
        match self {
            Self::Table => payload(data),
            Self::Json => self.show(response, |_| String::new()),
        }
    }
}

/// A response in JSON that is a list and a count, printed as the list comes.
pub(crate) struct JsonList {
    field: &'static str,
    is_open: bool,
    /// The first write error. The command still runs to its end, and reports it then.
    printed: Result<()>,
}

impl JsonList {
    pub(crate) fn new(field: &'static str) -> Self {
        Self { field, is_open: false, printed: Ok(()) }
    }

    pub(crate) fn print(&mut self, items: &[impl Serialize]) {
        if self.printed.is_ok() {
            self.printed = self.format(items).and_then(print);
        }
    }

    pub(crate) fn finish(self, count_field: &str, count: u32) -> Result<()> {
        self.printed?;
        let ([first, second], gap) = ([0, 1].map(Self::new_line), Self::gap());
        match self.is_open {
            true => print(format!("{second}],{second}\"{count_field}\":{gap}{count}{first}}}\n")),
            false => print("{}\n"),
        }
    }

    fn format(&mut self, items: &[impl Serialize]) -> Result<String> {
        let (mut text, item_line) = (String::new(), Self::new_line(2));
        for item in items {
            text += &match mem::replace(&mut self.is_open, true) {
                true => ",".to_owned(),
                false => format!("{{{}\"{}\":{}[", Self::new_line(1), self.field, Self::gap()),
            };
            let json = match is_captured() {
                true => serde_json::to_string(item)?,
                false => serde_json::to_string_pretty(item)?,
            };
            text += &format!("\n{}", escape::json(&json)).replace('\n', &item_line);
        }
        Ok(text)
    }

    fn new_line(depth: usize) -> String {
        if is_captured() { String::new() } else { "\n".to_owned() + &"  ".repeat(depth) }
    }

    fn gap() -> &'static str {
        if is_captured() { "" } else { " " }
    }
}

/// Writes a peer's bytes: exactly to a file or a pipe, and escaped to a terminal.
pub(crate) fn payload(bytes: &[u8]) -> Result<()> {
    if is_captured() || io::stdout().is_terminal() {
        print(escape::payload(bytes))
    } else {
        print(bytes)
    }
}

/// What a command printed under `--nodes`.
#[derive(Default)]
pub(crate) struct Printed {
    pub(crate) text: String,
    /// The same, with its moments and ages blanked.
    pub(crate) without_times: String,
}

/// A buffer for what a command prints. It keeps its text if the command is cancelled.
#[derive(Clone, Default)]
pub(crate) struct Capture(Rc<RefCell<Printed>>);

impl Capture {
    /// Runs `command` with its output going here. Each JSON response is then on one line.
    pub(crate) async fn run<T>(&self, command: impl Future<Output = T>) -> T {
        CAPTURED.scope(self.clone(), command).await
    }

    pub(crate) fn printed(self) -> Printed {
        self.0.take()
    }

    fn add(&self, text: &str, without_times: &str) {
        let mut printed = self.0.borrow_mut();
        printed.text += text;
        printed.without_times += without_times;
    }
}

pub(crate) fn is_captured() -> bool {
    CAPTURED.try_with(|_| ()).is_ok()
}

fn print_rendered(render: impl Fn() -> String) -> Result<()> {
    CAPTURED.try_with(|it| it.add(&render(), &without_times(&render))).or_else(|_| print(render()))
}

pub(crate) fn print(bytes: impl AsRef<[u8]>) -> Result<()> {
    let capture = |capture: &Capture| {
        let text = String::from_utf8_lossy(bytes.as_ref());
        capture.add(&text, &text);
    };
    if CAPTURED.try_with(capture).is_ok() {
        return Ok(());
    }
    let mut stdout = io::stdout().lock();
    stdout.write_all(bytes.as_ref()).and_then(|()| stdout.flush()).map_err(Error::Output)
}
