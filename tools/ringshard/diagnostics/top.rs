//! `ringshard top`

use std::collections::VecDeque;
use std::io::{self, IsTerminal};
use std::os::unix::ffi::OsStrExt;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::Stylize;
use ratatui::text::Line;
use ratatui::widgets::{Block, Borders, Paragraph, Row, Sparkline, Table, TableState, Wrap};
use ratatui::{DefaultTerminal, Frame};
use ringshard::PeerState;
use ringshard::inspect::{Folder, Pace, Serving, Snapshot, TableInfo};

use super::text;
use crate::command::output::printable;
use crate::command::{interrupt, units};

const HISTORY: usize = 400;
const TREND: usize = 10;

/// Watch the segments live: rates, fill, lag and peers
#[derive(clap::Args)]
#[command(after_help = "Example:\n  ringshard top --interval 250ms")]
pub struct Top {
    /// The time between two looks
    #[arg(long, value_name = "T", default_value = "500ms", value_parser = units::duration)]
    interval: Duration,
}

struct Watched {
    name: String,
    snapshot: ringshard::Result<Snapshot>,
    /// Messages or updates a second, the latest last.
    rates: VecDeque<u64>,
    bytes_per_s: u64,
    /// Each shard's updates a second.
    shard_rates: Vec<u64>,
    pace: Option<Pace>,
}

impl Watched {
    fn new(name: String, snapshot: ringshard::Result<Snapshot>, earlier: Option<Self>, seconds: f64) -> Self {
        let mut watched = Self {
            name,
            snapshot,
            rates: VecDeque::new(),
            bytes_per_s: 0,
            shard_rates: Vec::new(),
            pace: None,
        };
        if let (Ok(now), Some(Self { snapshot: Ok(then), rates, .. })) = (&watched.snapshot, earlier)
            && now.id == then.id
        {
            let rate = |count: fn(&ringshard::inspect::Ring) -> u64| {
                let total = |segment: &Snapshot| segment.rings.iter().map(count).fold(0, u64::saturating_add);
                (total(now).saturating_sub(total(&then)) as f64 / seconds).round() as u64
            };
            (watched.rates, watched.bytes_per_s) = (rates, rate(|ring| ring.tail));
            watched.shard_rates = text::update_rates(&then, now, seconds);
            let got =
                |segment: &Snapshot| segment.spool.as_ref().map_or(0, |spool| spool.sent - spool.waiting);
            let items_per_s = (got(now).saturating_sub(got(&then)) as f64 / seconds).round() as u64;
            watched.pace = now.pace(Some(&then));
            let batches_per_s = watched.pace.as_ref().map_or(0, |pace| pace.batches_per_s.round() as u64);
            let rates = watched.shard_rates.iter().copied().chain([items_per_s, batches_per_s]);
            watched.rates.push_back(rates.fold(rate(|ring| ring.messages), u64::saturating_add));
            watched.rates.drain(..watched.rates.len().saturating_sub(HISTORY));
        }
        watched
    }

    fn recent(&self, count: usize) -> impl Iterator<Item = u64> + Clone {
        self.rates.range(self.rates.len().saturating_sub(count)..).copied()
    }

    fn row(&self, name_width: usize) -> Row<'static> {
        // The ends of names tell a job's segments apart.
        let excess = self.name.chars().count().saturating_sub(name_width);
        let name = if excess > 0 {
            format!("…{}", self.name.chars().skip(excess + 1).collect::<String>())
        } else {
            self.name.clone()
        };
        let segment = match &self.snapshot {
            Ok(segment) => segment,
            Err(error) => return Row::new([name, text::fault(error).into()]).red(),
        };
        let peak = self.recent(TREND).max().unwrap_or(0).max(1) as f64;
        let bar = |rate: u64| {
            [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'][(8.0 * rate as f64 / peak).ceil() as usize]
        };
        let items =
            segment.spool.iter().filter_map(|spool| Some(spool.waiting as f64 / spool.max_items? as f64));
        let fill = segment.rings.iter().map(text::fill).chain(items).fold(0.0, f64::max);
        let figures = [
            count(self.rates.back().map_or(0, |&rate| rate)),
            text::size(self.bytes_per_s),
            format!("{:.0}%", 100.0 * fill),
            text::backlog(segment),
        ];
        let figures = match (figures, &segment.table) {
            (figures, None) => figures,
            ([rate, .., lag], Some(table)) if table.served.is_some() => {
                [rate, String::new(), String::new(), lag]
            }
            _ => Default::default(),
        };
        let figures = figures.map(|figure| Line::from(figure).right_aligned());
        let row = Row::new(
            [name.into(), segment.kind.clone().into()].into_iter().chain(figures).chain([self
                .recent(TREND)
                .map(bar)
                .collect::<String>()
                .cyan()
                .into()]),
        );
        if segment.peers.iter().any(|peer| matches!(peer.state, PeerState::Dead | PeerState::Stopped)) {
            row.yellow()
        } else {
            row
        }
    }

    fn served_table(&self, segment: &Snapshot, served: &Serving) -> Table<'static> {
        let row = |slot: usize, role: &str, lag_bytes, pace: String| {
            let (pid, state) = segment
                .peer(slot)
                .map_or(("-".into(), "absent".into()), |peer| (peer.pid.to_string(), peer.state.to_string()));
            Row::new([slot.to_string(), role.into(), pid, state, text::size(lag_bytes), pace])
        };
        let shards = served.shards.iter().enumerate().map(|(slot, shard)| {
            let rate = count(self.shard_rates.get(slot).copied().unwrap_or(0));
            row(slot, "shard", shard.lag_bytes, format!("{rate} updates/s, {} in all", count(shard.updates)))
        });
        let workers = served.workers.iter().map(|worker| {
            let pace = match (&worker.cut_off_reason, worker.steps_behind) {
                (Some(reason), _) => format!("cut off by {}", printable(reason.as_bytes())),
                (None, steps) => steps.map(|steps| format!("{steps} step(s) behind")).unwrap_or_default(),
            };
            row(worker.slot, "worker", worker.lag_bytes, pace)
        });
        Table::new(shards.chain(workers), [Length(4), Length(6), Length(8), Length(9), Length(10), Fill(1)])
            .header(Row::new(["SLOT", "ROLE", "PID", "STATE", "LAG", "PROGRESS"]).bold())
    }

    fn draw_details(&self, frame: &mut Frame<'_>, chart: Rect, peers: Rect) {
        let block = |title: String| Block::new().borders(Borders::TOP).title(title);
        let segment = match &self.snapshot {
            Ok(segment) => segment,
            Err(error) => {
                return frame.render_widget(
                    Paragraph::new(error.to_string()).wrap(Wrap::default()).block(block(String::new())),
                    chart,
                );
            }
        };
        let rates = self.recent(chart.width.into());
        let title = match &segment.table {
            Some(TableInfo { rows, columns, served: Some(served), .. }) => {
                let peak = count(rates.clone().max().unwrap_or(0));
                format!("updates/s, up to {peak}; {rows} rows by {columns} columns, {} ", served.optimizer)
            }
            Some(table) => {
                format!("{} rows by {} columns, split: {} ", table.rows, table.columns, table.split)
            }
            None => match (&self.pace, &segment.pool) {
                (Some(pace), _) => format!("{pace} "),
                (_, Some(pool)) => text::buffers(pool) + " ",
                _ => format!("messages/s, up to {} ", count(rates.clone().max().unwrap_or(0))),
            },
        };
        frame.render_widget(Sparkline::default().data(rates).cyan().block(block(title).reset()), chart);
        if let Some(served) = segment.served() {
            let title = format!("shards and workers of {} ", self.name);
            return frame.render_widget(self.served_table(segment, served).block(block(title)), peers);
        }
        if !segment.loader_workers.is_empty() {
            let table = Table::new(text::loader_workers(segment).into_iter().map(Row::new), [Length(9); 6]);
            let table = table.header(Row::new(text::LOADER_TITLES).bold());
            return frame.render_widget(table.block(block(format!("workers of {} ", self.name))), peers);
        }
        let rows = segment.peers.iter().map(|peer| {
            let cursors = segment
                .rings
                .iter()
                .flat_map(|ring| &ring.cursors)
                .filter(|cursor| cursor.readers.contains(&peer.slot));
            let lag = cursors.map(|cursor| cursor.lag_bytes).reduce(u64::saturating_add);
            Row::new(
                text::peer(peer)
                    .into_iter()
                    .chain([lag.map(text::size).unwrap_or_default()])
                    .chain(text::latency(segment, peer)),
            )
        });
        let table = Table::new(rows, [4, 8, 7, 10, 8, 9, 9, 7, 7, 7, 13].map(Length)).header(
            Row::new(text::PEER_TITLES.into_iter().chain(["LAG"]).chain(text::LATENCY_TITLES)).bold(),
        );
        frame.render_widget(
            table.block(block(format!("{} peer(s) of {} ", segment.peers.len(), self.name))),
            peers,
        );
    }
}

fn count(number: u64) -> String {
    match number {
        ..10_000 => number.to_string(),
        10_000..1_000_000 => format!("{:.1}k", number as f64 / 1e3),
        _ => format!("{:.1}M", number as f64 / 1e6),
    }
}

fn draw(frame: &mut Frame<'_>, folder: &Folder, segments: &[Watched], selection: &mut TableState) {
    let [title, list, chart, peers] =
        Layout::vertical([Length(1), Fill(3), Length(5), Fill(2)]).areas(frame.area());
    let [title, keys] = Layout::horizontal([Fill(1), Length(18)]).areas(title);
    let memory = segments.iter().flat_map(|watched| &watched.snapshot).map(|segment| segment.bytes).sum();
    frame.render_widget(
        format!("{} segment(s), {}, in {:?}", segments.len(), text::size(memory), folder.path()),
        title,
    );
    frame.render_widget(Line::from("↑↓ select  q quit").dim().right_aligned(), keys);

    let widths = [10, 7, 10, 4, 10, TREND as u16];
    let name_width = list.width.saturating_sub(widths.iter().map(|width| width + 1).sum()).max(8);
    let titles = ["NAME".into(), "KIND".into()]
        .into_iter()
        .chain(["MSG/S", "BYTES/S", "FILL", "LAG"].map(|title| Line::from(title).right_aligned()));
    let table = Table::new(
        segments.iter().map(|watched| watched.row(name_width.into())),
        [name_width].into_iter().chain(widths),
    );
    let table = table
        .header(Row::new(titles.chain(["TREND".into()])).bold())
        .row_highlight_style(ratatui::style::Modifier::REVERSED);
    frame.render_stateful_widget(table, list, selection);
    if let Some(watched) = selection.selected().and_then(|index| segments.get(index)) {
        watched.draw_details(frame, chart, peers);
    }
}

impl Top {
    pub fn run(self, folder: &Folder) -> Result<()> {
        ensure!(
            io::stdout().is_terminal(),
            "top needs a terminal\n  in a script, use `ringshard ls --json` or `ringshard metrics`"
        );
        interrupt::defer();
        interrupt::listen()?;
        let watched =
            ratatui::try_init().map_err(Into::into).and_then(|terminal| self.watch(folder, terminal));
        ratatui::restore();
        watched
    }

    fn watch(&self, folder: &Folder, mut terminal: DefaultTerminal) -> Result<()> {
        let (mut segments, mut selection, mut looked) =
            (Vec::<Watched>::new(), TableState::new(), Instant::now());
        loop {
            let seconds = std::mem::replace(&mut looked, Instant::now()).elapsed().as_secs_f64();
            let selected = selection.selected().and_then(|index| Some(segments.get(index)?.name.clone()));
            let mut earlier: std::collections::HashMap<_, _> =
                segments.drain(..).map(|watched| (watched.name.clone(), watched)).collect();
            for (name, snapshot) in folder.snapshots()? {
                let name = printable(name.as_bytes());
                segments.push(Watched::new(name.clone(), snapshot, earlier.remove(&name), seconds));
            }
            selection.select(Some(
                segments.iter().position(|watched| Some(&watched.name) == selected.as_ref()).unwrap_or(0),
            ));

            terminal.draw(|frame| draw(frame, folder, &segments, &mut selection))?;
            while let Some(left) = self.interval.max(Duration::from_millis(10)).checked_sub(looked.elapsed())
            {
                interrupt::check()?;
                if !event::poll(left.min(Duration::from_millis(250)))? {
                    continue;
                }
                if let Event::Key(key) = event::read()? {
                    match key.code {
                        KeyCode::Char('q') | KeyCode::Esc => return Ok(()),
                        KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => return Ok(()),
                        KeyCode::Down | KeyCode::Char('j') => selection.select_next(),
                        KeyCode::Up | KeyCode::Char('k') => selection.select_previous(),
                        _ => {}
                    }
                }
                terminal.draw(|frame| draw(frame, folder, &segments, &mut selection))?;
            }
        }
    }
}
