//! A process's driver, and the checks that stand before every call.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::objects::{
    Allocation, Capture, Chunk, Event, Function, Handle, Mapping, Module, Registration,
    Reservation, Stream,
};
use crate::settings::{Settings, Vendor};
use crate::status::{self, Failure, Outcome, Status, refuse_unless};

/// No process maps anything this high, so the CPU faults on a device address.
pub const FIRST_ADDRESS: u64 = 0x00e0 << 48;

static DRIVER: Mutex<Option<Driver>> = Mutex::new(None);
/// The process that began to initialise it. Outside the lock, which a fork may copy while it is held.
static OWNER: AtomicU32 = AtomicU32::new(0);

thread_local! {
    /// The ordinal of the device whose primary context is current.
    pub static CURRENT: Cell<Option<usize>> = const { Cell::new(None) };
    /// From HIP 7.0 on, a later call's success does not clear it.
    pub static LAST_ERROR: Cell<Status> = const { Cell::new(0) };
}

/// What must come before a call.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Needs {
    Nothing,
    Init,
    Context,
}

/// Memory is keyed by its device address, and all else by its handle. Neither is ever reused.
pub struct Driver {
    pub settings: Settings,
    /// What every call fails with from now on.
    pub sticky: Option<Status>,
    /// How often each device's primary context is retained, by ordinal.
    pub retained: BTreeMap<usize, usize>,
    pub allocations: BTreeMap<u64, Allocation>,
    pub registrations: BTreeMap<u64, Registration>,
    pub reservations: BTreeMap<u64, Reservation>,
    pub mappings: BTreeMap<u64, Mapping>,
    pub handles: BTreeMap<u64, Handle>,
    pub streams: BTreeMap<u64, Stream>,
    pub events: BTreeMap<u64, Event>,
    /// By their stream.
    pub captures: BTreeMap<u64, Capture>,
    pub modules: BTreeMap<u64, Module>,
    pub functions: BTreeMap<u64, Function>,
    pub longest_queue: usize,
    pub followed_events: usize,
    /// The bytes that have been copied to or from the host.
    pub host_bytes: usize,
    /// Those of them that were not pinned.
    pub pageable_bytes: usize,
    /// The chunks that were released, on a version that does not free them.
    pub leaked: Vec<Chunk>,
    last_handle: u64,
    next_address: u64,
}

impl Driver {
    fn new(vendor: Vendor) -> Self {
        let settings = Settings::read(vendor);
        Self {
            sticky: settings.visible.is_empty().then_some(status::NO_DEVICE),
            settings,
            retained: BTreeMap::new(),
            allocations: BTreeMap::new(),
            registrations: BTreeMap::new(),
            reservations: BTreeMap::new(),
            mappings: BTreeMap::new(),
            handles: BTreeMap::new(),
            streams: BTreeMap::new(),
            events: BTreeMap::new(),
            captures: BTreeMap::new(),
            modules: BTreeMap::new(),
            functions: BTreeMap::new(),
            longest_queue: 0,
            followed_events: 0,
            host_bytes: 0,
            pageable_bytes: 0,
            leaked: Vec::new(),
            last_handle: 0x1000,
            next_address: FIRST_ADDRESS,
        }
    }

    pub fn new_handle(&mut self) -> u64 {
        self.last_handle += 16;
        self.last_handle
    }

    /// Leaves a gap behind them, so that an overrun reaches no neighbour.
    pub fn new_addresses(&mut self, len: u64, alignment: u64) -> u64 {
        let start = self.next_address.next_multiple_of(alignment);
        self.next_address = start + len + 1;
        start
    }

    /// The calling thread's device.
    pub fn current(&self) -> Outcome<usize> {
        // HIP falls back to device 0 in silence, which is wrong in a process that chose another.
        let may_default = self.retained.is_empty() || self.retained.contains_key(&0);
        CURRENT.get().or((self.settings.is_hip() && may_default).then_some(0)).ok_or(
            Failure::Broke(status::INVALID_CONTEXT, "the calling thread needs a current context"),
        )
    }

    fn admit(&mut self, call: &str, needs: Needs) -> Outcome {
        if let Some((_, status)) = self.settings.failure.take_if(|(name, _)| name == call) {
            if call == "init" || status::is_sticky(status) {
                self.sticky = Some(status);
            }
            return Err(Failure::Refused(status));
        }
        self.sticky.map_or(Ok(()), |status| refuse_unless(false, status))?;
        if needs == Needs::Context {
            self.current()?;
        }
        self.check_captures(call)
    }

    fn count(&self, what: &str) -> Option<usize> {
        Some(match what {
            "allocations" => self.allocations.len(),
            "registrations" => self.registrations.len(),
            "reservations" => self.reservations.len(),
            "mappings" => self.mappings.len(),
            "handles" => self.handles.len(),
            "events" => self.events.len(),
            "modules" => self.modules.len(),
            "queued" => self.streams.values().map(|stream| stream.queue.len()).sum(),
            "longest queue" => self.longest_queue,
            "followed events" => self.followed_events,
            "host bytes" => self.host_bytes,
            "pageable bytes" => self.pageable_bytes,
            _ => return None,
        })
    }
}

/// How many of `what` the driver holds, if it is initialised and knows that word.
pub fn count(what: &str) -> Option<usize> {
    DRIVER.lock().expect("a panic aborts").as_ref()?.count(what)
}

pub fn enter(
    vendor: Vendor,
    call: &str,
    needs: Needs,
    body: impl FnOnce(&mut Driver) -> Outcome,
) -> Outcome {
    let uninitialised = |rule| Err(Failure::Broke(status::NOT_INITIALIZED, rule));
    match OWNER.load(Ordering::SeqCst) {
        0 if vendor == Vendor::Cuda && needs != Needs::Nothing => {
            return uninitialised("cuInit must come first");
        }
        0 => OWNER.store(std::process::id(), Ordering::SeqCst),
        owner if owner != std::process::id() => {
            return uninitialised("a child must not use the driver after its parent's init");
        }
        _ => {}
    }
    // Outside the lock, so that other threads go on.
    let busy_flag = (call == "event_wait").then(|| std::env::var_os("FAKE_DRIVER_BUSY")).flatten();
    while busy_flag.as_ref().is_some_and(|flag| std::fs::exists(flag).unwrap_or(false)) {
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
    let mut driver = DRIVER.lock().expect("a panic aborts");
    let driver = driver.get_or_insert_with(|| Driver::new(vendor));
    status::require(driver.settings.vendor == vendor, "a process must keep to one vendor")?;
    driver.admit(call, needs)?;
    body(driver)
}

pub fn conclude(symbol: &str, outcome: Outcome) -> Status {
    let status = match outcome {
        Ok(()) => return 0,
        Err(Failure::Refused(status)) => status,
        Err(Failure::Broke(status, rule)) => {
            status::report(symbol, rule);
            status
        }
    };
    LAST_ERROR.set(status);
    status
}
