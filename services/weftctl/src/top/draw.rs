//! The screen. Whatever the daemon said is escaped on its way into a cell.

use ratatui::{
    Frame,
    layout::{Constraint, Layout, Rect},
    style::{Style, Stylize},
    text::Line,
    widgets::{Row, Table},
};
use weft_proto::v1;

use super::rates::{PortRates, View};
use crate::{
    escape,
    render::value::{age, bytes, count, port as port_name, word},
};

const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
const GAP: u16 = 2;

/// A table whose columns are as wide as their text. A heading that starts with `>` is of numbers.
struct Section {
    headings: &'static [&'static str],
    rows: Vec<(Vec<String>, Style)>,
    when_empty: &'static str,
}

pub(super) fn screen(frame: &mut Frame<'_>, view: &View) {
    let (ports, sa) = (ports(view), sa_ports(view));
    // Neither the ports nor the SA may push the connections off the screen.
    let most = frame.area().height * 2 / 5;
    let height =
        |section: &Section| Constraint::Length((section.rows.len().min(64) as u16 + 1).min(most));
    let heights = [Constraint::Length(1), height(&ports), height(&sa), Constraint::Fill(1)];
    let [title, first, second, mut rest] = Layout::vertical(heights).spacing(1).areas(frame.area());
    frame.render_widget(heading(view), title);
    ports.draw(frame, first);
    sa.draw(frame, second);
    if !view.sample.jobs.is_empty() {
        let jobs = jobs(view);
        let heights = [height(&jobs), Constraint::Fill(1)];
        let [third, below] = Layout::vertical(heights).spacing(1).areas(rest);
        jobs.draw(frame, third);
        rest = below;
    }
    connections(view, rest.height.saturating_sub(1).into()).draw(frame, rest);
}

fn heading(view: &View) -> Line<'static> {
    let node = &view.sample.node;
    let name = escape::line(&node.name).bold();
    let state = match &view.problem {
        Some(problem) => format!("  OUT OF DATE: {}", escape::line(problem)).red().bold(),
        None => format!(
            "  up {}, {}, {}, {} waiting",
            age(node.start_time),
            count(node.listener_count.into(), "listener"),
            count(node.connection_count.into(), "connection"),
            count(node.pending_request_count.into(), "request"),
        )
        .into(),
    };
    Line::from(vec![name, state, "  (q quits)".dim()])
}

fn ports(view: &View) -> Section {
    let unknown = PortRates::default();
    let rows = view.sample.node.ports.iter().map(|port| {
        let rates = view.ports.get(&port.name).unwrap_or(&unknown);
        let errors = port
            .counters
            .as_ref()
            .map(|it| it.errors.values().copied().fold(0, u64::saturating_add));
        let rises: Vec<_> =
            rates.new_errors.iter().map(|(name, n)| format!("{name} +{n}")).collect();
        let cells = vec![
            port.name.clone(),
            if port.active { "active".into() } else { "down".into() },
            bits(Some(f64::from(port.rate_mbps) * 1e6 / 8.0).filter(|&rate| rate > 0.0)),
            bits(rates.bytes.sent),
            bits(rates.bytes.received),
            figure(rates.packets.sent.or(rates.packets.received).map(|_| rates.packets.total())),
            errors.map(|errors| errors.to_string()).unwrap_or_default(),
            rises.join(", "),
            trend(rates),
        ];
        (cells, if port.active && rises.is_empty() { Style::new() } else { Style::new().red() })
    });
    let headings = &[
        "PORT",
        "STATE",
        ">LINK",
        ">SEND",
        ">RECEIVE",
        ">PKT/S",
        ">ERRORS",
        "NEW ERRORS",
        "TREND",
    ];
    Section { headings, rows: rows.collect(), when_empty: "No RDMA ports." }
}

fn sa_ports(view: &View) -> Section {
    let rows = view.sample.sa_ports.iter().map(|port| {
        let rates = view.sa_ports.get(&port.name).copied().unwrap_or_default();
        let cells = vec![
            port_name(&port.name, port.simulated),
            port.queue_length.to_string(),
            format!("{}/{}", port.in_flight, port.depth),
            figure(rates.queries),
            figure(rates.retries),
            figure(rates.timeouts),
            port.problem.clone(),
        ];
        let style = match port.queue_length {
            _ if !port.problem.is_empty() || rates.timeouts > Some(0.0) => Style::new().red(),
            0 => Style::new(),
            _ => Style::new().yellow(),
        };
        (cells, style)
    });
    let headings =
        &["SA PORT", ">QUEUE", ">IN FLIGHT", ">QUERIES/S", ">RETRIES/S", ">TIMEOUTS/S", "PROBLEM"];
    Section { headings, rows: rows.collect(), when_empty: "No port has a subnet administrator." }
}

/// The stalled ones first.
fn jobs(view: &View) -> Section {
    let is_stalled = |job: &v1::Job| job.state() == v1::JobState::Stalled;
    let mut jobs: Vec<_> = view.sample.jobs.iter().collect();
    jobs.sort_by_key(|job| !is_stalled(job));
    let rows = jobs.into_iter().map(|job| {
        let cells = vec![
            job.name.clone(),
            job.user.clone(),
            job.command.clone(),
            word::<v1::JobState>(job.state),
            job.diagnosis_id.clone(),
            job.open_queue_pairs.to_string(),
            age(job.progress_time),
            crate::render::job::peers(job),
        ];
        (cells, if is_stalled(job) { Style::new().red() } else { Style::new() })
    });
    let headings = &["JOB", "USER", "COMMAND", "STATE", "DIAGNOSIS", ">QPS", ">IDLE", "PEERS"];
    Section { headings, rows: rows.collect(), when_empty: "" }
}

/// The busiest first, and the latest failures last.
fn connections(view: &View, room: usize) -> Section {
    let flow = |it: &v1::Connection| view.connections.get(&it.id).copied().unwrap_or_default();
    let mut live: Vec<_> = view.sample.live.iter().collect();
    live.sort_by(|a, b| flow(b).total().total_cmp(&flow(a).total()));
    live.truncate(room.saturating_sub(view.sample.failed.len()).max(room / 2));
    let rows = live.into_iter().chain(&view.sample.failed).map(|connection| {
        let size = |rate: Option<f64>| rate.map(|it| bytes(it as u64) + "/s").unwrap_or_default();
        let (state, style) = match &connection.end {
            Some(end) => (word::<v1::EndCause>(end.cause), Style::new().red()),
            None => (word::<v1::ConnectionState>(connection.state), Style::new()),
        };
        let cells = vec![
            connection.id.clone(),
            state,
            connection.peer_address.clone(),
            match connection.port.as_str() {
                "" => word::<v1::Transport>(connection.transport),
                port => port.into(),
            },
            size(flow(connection).sent),
            size(flow(connection).received),
            age(connection.create_time),
            connection.listener.clone(),
        ];
        (cells, style)
    });
    let headings = &["ID", "STATE", "PEER", "OVER", ">SEND", ">RECEIVE", ">AGE", "LISTENER"];
    Section { headings, rows: rows.collect(), when_empty: "No connections." }
}

impl Section {
    /// Columns that do not fit are left out, from the right.
    fn draw(self, frame: &mut Frame<'_>, area: Rect) {
        if self.rows.is_empty() {
            return frame.render_widget(self.when_empty.dim(), area);
        }
        let lines = |cells: Vec<String>| -> Vec<Line<'static>> {
            let line = |(text, heading): (String, &&str)| {
                let line =
                    Line::from(if text.is_empty() { "-".into() } else { escape::line(&text) });
                if heading.starts_with('>') { line.right_aligned() } else { line }
            };
            cells.into_iter().zip(self.headings).map(line).collect()
        };
        let headings =
            lines(self.headings.iter().map(|it| it.trim_start_matches('>').into()).collect());
        let rows: Vec<_> =
            self.rows.into_iter().map(|(cells, style)| (lines(cells), style)).collect();
        let mut room = area.width;
        let widths = (0..headings.len()).map_while(|column| {
            let cells = rows.iter().map(|(cells, _)| cells).chain([&headings]);
            let widest = cells.map(|cells| cells[column].width()).max()?;
            let is_number = self.headings[column].starts_with('>');
            // A truncated number would be misread.
            let width = widest.min(room.into()) as u16;
            room = room.saturating_sub(width.saturating_add(GAP));
            (width > 0 && (!is_number || usize::from(width) == widest)).then_some(width)
        });
        let widths: Vec<_> = widths.collect();
        let row = |mut cells: Vec<Line<'static>>, style| {
            cells.truncate(widths.len());
            Row::new(cells).style(style)
        };
        let rows = rows.into_iter().map(|(cells, style)| row(cells, style));
        let table = Table::new(rows, widths.clone()).header(row(headings, Style::new().reversed()));
        frame.render_widget(table.column_spacing(GAP), area);
    }
}

/// A sparkline, scaled to its own peak.
fn trend(rates: &PortRates) -> String {
    let peak = rates.trend.iter().copied().fold(1.0, f64::max);
    rates.trend.iter().map(|rate| BARS[((rate / peak * 7.0).round() as usize).min(7)]).collect()
}

/// Links are rated in bits, so their traffic is too.
fn bits(bytes_each_second: Option<f64>) -> String {
    bytes_each_second.map(|rate| figure(Some(8.0 * rate)) + "b/s").unwrap_or_default()
}

fn figure(number: Option<f64>) -> String {
    let Some(number) = number else { return String::new() };
    let units = [(1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")];
    match units.into_iter().find(|&(scale, _)| number >= scale) {
        Some((scale, unit)) if number < 99.95 * scale => format!("{:.1}{unit}", number / scale),
        Some((scale, unit)) => format!("{:.0}{unit}", number / scale),
        None => format!("{:.0}", number.ceil()),
    }
}
