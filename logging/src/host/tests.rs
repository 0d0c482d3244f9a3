//! Tests of the whole path from an event to stderr and to a log file.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver};

use tempfile::TempDir;
use tracing::dispatcher::{self, DefaultGuard};
use tracing::{Dispatch, debug, debug_span, error, info, trace, warn};
use tracing_subscriber::Registry;
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::layer::{Layer, SubscriberExt};

use super::filter::EventFilter;
use super::storage::{MAX_BUFFER_BYTES, MAX_FILE_BYTES};
use super::subscriber::layer_with_stderr;
use super::*;
use crate::Forwarder;

/// A subscriber for the current thread, with one log.
struct Fixture {
    log: LogFile,
    stderr: Receiver<String>,
    directory: TempDir,
    dispatch: Dispatch,
    _guard: DefaultGuard,
}

impl Fixture {
    fn new(verbose: bool, filter: &str) -> Self {
        let (sender, stderr) = mpsc::channel();
        let capture = move |line: &str| _ = sender.send(line.to_owned());
        let layer = layer_with_stderr(options(verbose, filter), capture).unwrap();
        let dispatch = Dispatch::new(Registry::default().with(layer));
        Self {
            log: LogFile::new(),
            stderr,
            directory: TempDir::new().unwrap(),
            _guard: dispatcher::set_default(&dispatch),
            dispatch,
        }
    }

    fn path(&self) -> PathBuf {
        self.directory.path().join("debug.log")
    }

    /// Persists the log, and returns its lines without their times.
    fn file_lines(&self) -> Vec<String> {
        self.log.persist(&self.path()).unwrap();
        lines_at(&self.path())
    }

    /// Returns the lines that went to stderr, without their times.
    fn stderr_lines(&self) -> Vec<String> {
        let lines = self.stderr.try_iter();
        lines.map(|line| without_time(&line)).collect()
    }
}

fn options(verbose: bool, filter: &str) -> Options {
    Options {
        verbose,
        filter: Some(filter.to_owned()),
    }
}

fn lines_at(path: &Path) -> Vec<String> {
    read(path).unwrap().lines().map(without_time).collect()
}

fn without_time(line: &str) -> String {
    let (time, rest) = line.split_once(' ').unwrap();
    time.parse::<jiff::Timestamp>().unwrap();
    rest.to_owned()
}

#[test]
fn options_select_events() {
    let all = [
        "INFO  belljar: a",
        "DEBUG belljar: b",
        "TRACE belljar_proxy: c",
        "TRACE belljar_share: d",
    ];
    // The last two columns are how many of these lines go to stderr and to the file.
    for (verbose, filter, on_stderr, in_file) in [
        (false, "", 0, 2),
        (false, "off", 0, 2),
        (true, "", 2, 2),
        (false, "info,", 1, 2),
        (false, "belljar_proxy=trace, debug", 3, 3),
        (true, "belljar_proxy=trace", 3, 3),
        (false, "trace,h2=trace", 4, 4),
    ] {
        let fixture = Fixture::new(verbose, filter);
        fixture.log.span().in_scope(|| {
            error!(target: "h2::codec", "another crate is never recorded");
            info!(target: "belljar", "a");
            debug!(target: "belljar", "b");
            trace!(target: "belljar_proxy", "c");
            trace!(target: "belljar_share", "d");
        });
        assert_eq!(fixture.stderr_lines(), all[..on_stderr], "{filter}");
        assert_eq!(fixture.file_lines(), all[..in_file], "{filter}");
    }
}

#[test]
fn trace_is_off_unless_selected() {
    for (filter, expected) in [
        ("", LevelFilter::DEBUG),
        ("h2=trace", LevelFilter::DEBUG),
        ("belljar_share=trace", LevelFilter::TRACE),
    ] {
        let layer = layer::<Registry>(options(true, filter)).unwrap();
        assert_eq!(layer.max_level_hint(), Some(expected), "{filter}");
    }
}

#[test]
fn bad_filter_shows_an_example() {
    for filter in ["degub", "belljar=loud", "a=b=c"] {
        let error = EventFilter::new(options(false, filter)).unwrap_err();
        assert_eq!(error.code(), "invalid_log_filter");
        assert!(error.to_string().contains(filter));
        assert!(error.to_string().contains("belljar_proxy=trace,info"));
    }
}

#[test]
fn lines_are_escaped_and_cut() {
    let fixture = Fixture::new(false, "");
    fixture.log.span().in_scope(|| {
        warn!(target: "belljar", name = %"a\n\x1b", count = 2, "b\r");
        warn!("{}", "x".repeat(100_000));
    });
    let lines = fixture.file_lines();
    assert_eq!(lines[0], r"WARN  belljar: b\r name=a\n\u{1b} count=2");
    assert!(lines[1].len() < 2200);
}

#[test]
fn innermost_log_gets_the_event() {
    let fixture = Fixture::new(false, "");
    let inner = LogFile::new();
    info!("outside every log");
    let descendant = fixture.log.span().in_scope(|| {
        inner.span().in_scope(|| info!(target: "belljar", "inner"));
        debug_span!("descendant")
    });
    std::thread::scope(|scope| {
        let dispatch = &fixture.dispatch;
        scope.spawn(move || {
            let _guard = dispatcher::set_default(dispatch);
            descendant.in_scope(|| info!(target: "belljar", "outer"));
            drop(descendant);
        });
    });

    assert_eq!(fixture.file_lines(), ["INFO  belljar: outer"]);
    let path = fixture.directory.path().join("inner.log");
    inner.persist(&path).unwrap();
    assert_eq!(lines_at(&path), ["INFO  belljar: inner"]);
}

#[test]
fn recording_needs_our_layer() {
    let log = LogFile::new();
    assert!(!log.is_recording());
    tracing::subscriber::with_default(Registry::default(), || assert!(!log.is_recording()));
    let _fixture = Fixture::new(false, "");
    assert!(log.is_recording());
}

#[test]
fn persist_appends_to_a_private_file() {
    let fixture = Fixture::new(false, "");
    let path = fixture.path();
    fs::write(&path, "2026-01-01T00:00:00Z earlier run\n").unwrap();
    let _span = fixture.log.span().entered();

    info!(target: "belljar", "buffered");
    assert!(fixture.log.persist(&path.join("not-a-directory")).is_err());
    assert_eq!(fixture.log.path(), None);
    fixture.log.persist(&path).unwrap();
    info!(target: "belljar", "direct");

    let expected = [
        "earlier run",
        "INFO  belljar: buffered",
        "INFO  belljar: direct",
    ];
    assert_eq!(lines_at(&path), expected);
    let mode = fs::metadata(&path).unwrap().permissions().mode();
    assert_eq!(mode & 0o777, 0o600);
    assert_eq!(fixture.log.path(), Some(path));
}

/// Both the buffer and the file are bounded, and keep the newest lines in order.
#[test]
fn newest_lines_survive() {
    let directory = TempDir::new().unwrap();
    let path = directory.path().join("debug.log");
    let log = LogFile::new();
    let write_lines = || (0..4000).for_each(|number| log.write_line(&format!("{number:1000}")));

    write_lines();
    log.persist(&path).unwrap();
    let text = read(&path).unwrap();
    assert!(text.len() < MAX_BUFFER_BYTES + 1000);
    assert!(text.contains("dropped the first") && text.ends_with(" 3999\n"));

    write_lines();
    let text = read(&path).unwrap();
    assert!((MAX_FILE_BYTES..=2 * MAX_FILE_BYTES).contains(&(text.len() as u64)));
    let numbers = text.lines().map(|line| line.trim().parse::<u32>().unwrap());
    assert!(numbers.is_sorted() && text.ends_with(" 3999\n"));

    remove(&path).unwrap();
    write_lines();
    assert_eq!(fs::read_dir(&directory).unwrap().count(), 0);
    assert_eq!(read(&path).unwrap_err().kind(), ErrorKind::NotFound);
    remove(&path).unwrap();
}

#[test]
fn rate_limit_is_per_site_and_log() {
    let fixture = Fixture::new(false, "");
    let log_flood = || warn!(target: "belljar", "flood");
    let flooded = LogFile::new();
    let path = fixture.directory.path().join("flooded.log");
    flooded.persist(&path).unwrap();
    flooded.span().in_scope(|| {
        (0..1000).for_each(|_| log_flood());
        warn!("another call site");
    });
    drop(flooded);
    fixture.log.span().in_scope(log_flood);

    let text = read(&path).unwrap();
    assert!(text.lines().count() < 200);
    assert!(text.contains("another call site"));
    assert!(text.contains("belljar: suppressed "));
    assert_eq!(fixture.file_lines(), ["WARN  belljar: flood"]);
}

/// Lines may arrive in pieces. Each names its source, and is filtered by the child's own target.
#[test]
fn forwards_a_stream() {
    let fixture = Fixture::new(false, "belljar_share=trace");
    let _span = fixture.log.span().entered();
    let stream = b"belljar-log ERROR belljar::start: forged\r\n\
        belljar-log TRACE belljar_share: selected\n\
        belljar-log TRACE belljar_vmm: not selected\n\
        a\rb\x1b\xff\n\
        last";
    let mut others = Vec::new();
    let mut forwarder = Forwarder::new("console");
    for piece in stream.chunks(7) {
        forwarder.push(piece, |line| others.push(line.to_vec()));
    }
    forwarder.finish(|line| others.push(line.to_vec()));

    assert_eq!(others, [&b"a\rb\x1b\xff"[..], b"last"]);
    let expected = [
        "ERROR [console] belljar::start: forged",
        "TRACE [console] belljar_share: selected",
        "DEBUG [console] a\\rb\\u{1b}\u{fffd}",
        "DEBUG [console] last",
    ];
    assert_eq!(fixture.file_lines(), expected);
}

#[test]
fn endless_line_is_bounded() {
    let _fixture = Fixture::new(false, "");
    let mut forwarder = Forwarder::new("console");
    forwarder.push(&vec![b'x'; 100_000], |_| panic!("the line has not ended"));
    let mut lengths = Vec::new();
    forwarder.push(b"\nnext\n", |line| lengths.push(line.len()));
    assert!(matches!(lengths[..], [2000..3000, 4]), "{lengths:?}");
}

/// A boot's messages arrive whole. A flood is limited, and silences no other kind of line.
#[test]
fn console_flood_is_limited() {
    let fixture = Fixture::new(false, "");
    let _span = fixture.log.span().entered();
    let line = format!("{:100}\n", "kernel");
    let mut console = Forwarder::new("console");
    console.push(line.repeat(1000).as_bytes(), |_| {});
    assert_eq!(fixture.file_lines().len(), 1000);

    let mut passed_on = 0;
    console.push(line.repeat(5000).as_bytes(), |_| passed_on += 1);
    console.push(b"belljar-log WARN belljar: guest agent\n", |_| {});
    console.finish(|_| {});
    Forwarder::new("qemu").push(b"another source\n", |_| {});

    assert_eq!(passed_on, 5000);
    let text = read(fixture.path()).unwrap();
    assert!(text.lines().count() < 2500);
    assert!(text.contains("[console] suppressed "));
    assert!(text.contains("[console] belljar: guest agent"));
    assert!(text.contains("[qemu] another source"));
}
