//! Collecting the events in which workers say how they moved a file's bytes.

use std::sync::mpsc::{Receiver, Sender, channel};

use chipfork::Builder;
use chipfork_tests::{PATIENCE, Rig};
use tracing::field::{Field, Visit};
use tracing::{Event, Metadata, Subscriber, span};

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Transfer {
    pub moved: u64,
    pub direct_bytes: u64,
    pub calls: u64,
}

pub struct Transfers(Receiver<Transfer>);

impl Transfers {
    /// Starts a runtime, and listens to it.
    pub fn of(builder: Builder) -> (Rig, Self) {
        let (sender, receiver) = channel();
        let rig = tracing::subscriber::with_default(Listener(sender), || Rig::start(builder));
        (rig, Self(receiver))
    }

    pub fn next(&self) -> Transfer {
        self.0.recv_timeout(PATIENCE).expect("the worker reports each transfer")
    }
}

impl Visit for Transfer {
    fn record_u64(&mut self, field: &Field, value: u64) {
        match field.name() {
            "moved" => self.moved = value,
            "direct_bytes" => self.direct_bytes = value,
            "calls" => self.calls = value,
            _ => {}
        }
    }

    fn record_debug(&mut self, _: &Field, _: &dyn std::fmt::Debug) {}
}

struct Listener(Sender<Transfer>);

impl Subscriber for Listener {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.target() == "chipfork::file"
    }

    fn event(&self, event: &Event<'_>) {
        let mut transfer = Transfer::default();
        event.record(&mut transfer);
        let _ = self.0.send(transfer);
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
}
