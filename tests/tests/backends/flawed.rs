//! The example backend, with one thing wrong.
#![allow(unsafe_code)]

use std::any::Any;

use chipfork::backend::host::{self, HostQueue};
use chipfork::backend::{Backend, Device, Memory, Queue, Region, Span};
use chipfork::{ChipInfo, Code, Error, Program, Result};
use serde::{Deserialize, Serialize};

use crate::toy::Toy;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Flaw {
    DirtyMemory,
    EarlyFinish,
    EarlyFence,
    OverlongFill,
    StatesEverything,
    HidesHostAddresses,
    CompilesWithoutLog,
    PanicsWhenExhausted,
    DiesOnFree,
    HangsOnNativeStream,
    HangsOnAllocate,
    HasNoDriver,
    CrashesWhenListed,
    ListsOtherChips,
}

const TOY: Toy = Toy { chips: 2 };

fn die() -> ! {
    std::process::exit(3)
}

fn hang() -> ! {
    loop {
        std::thread::park();
    }
}

impl Backend for Flaw {
    fn list(&self) -> Result<Vec<ChipInfo>> {
        match self {
            Self::HasNoDriver => Err(Error::new(Code::NotSupported, "install \u{1b}[2Jlibtoy")),
            Self::CrashesWhenListed => die(),
            Self::ListsOtherChips => Ok(vec![self.open(1)?.info()]),
            _ => (0..TOY.chips).map(|index| Ok(self.open(index)?.info())).collect(),
        }
    }

    fn open(&self, index: usize) -> Result<Box<dyn Device>> {
        Ok(Box::new(FlawedChip(*self, TOY.open(index)?)))
    }
}

struct FlawedChip(Flaw, Box<dyn Device>);

// SAFETY: it breaks the trait's promises on purpose, in workers that only the suite uses.
unsafe impl Device for FlawedChip {
    fn info(&self) -> ChipInfo {
        let mut info = self.1.info();
        let stated = &mut info.capabilities;
        if self.0 == Flaw::StatesEverything {
            (stated.windows, stated.host_addressable, stated.modules) = (true, true, true);
            (stated.native_stream, stated.registers_host_memory) = (true, true);
            stated.source_language = Some("cuda-c".into());
        } else if self.0 == Flaw::CompilesWithoutLog {
            stated.source_language = Some("toy".into());
        }
        info
    }

    fn allocate(&self, len: u64) -> Result<Box<dyn Memory>> {
        match self.0 {
            Flaw::HangsOnAllocate => hang(),
            Flaw::HidesHostAddresses => host::allocate(len),
            Flaw::PanicsWhenExhausted => Ok(self.1.allocate(len).expect("memory is endless")),
            // Only `memory.zeroed` asks for this length.
            Flaw::DiesOnFree if len == 61 => Ok(Box::new(Fatal(self.1.allocate(len)?))),
            Flaw::DirtyMemory => {
                let memory = self.1.allocate(len)?;
                // SAFETY: the toy's device addresses are this process's own.
                unsafe { (memory.region().device as *mut u8).add(len as usize - 1).write(0xcd) };
                Ok(memory)
            }
            _ => self.1.allocate(len),
        }
    }

    fn queue(&self) -> Result<Box<dyn Queue>> {
        match self.0 {
            Flaw::EarlyFinish
            | Flaw::EarlyFence
            | Flaw::OverlongFill
            | Flaw::HangsOnNativeStream => {
                Ok(Box::new(LazyQueue { flaw: self.0, copies: Vec::new() }))
            }
            _ => self.1.queue(),
        }
    }

    unsafe fn load(&self, program: &Program) -> Result<Box<dyn Any + Send + Sync>> {
        match self.0 {
            Flaw::CompilesWithoutLog if program.is_source => {
                Err(Error::new(Code::KernelCompileFailed, "no"))
            }
            // SAFETY: the caller's promise.
            _ => unsafe { self.1.load(program) },
        }
    }
}

struct Fatal(Box<dyn Memory>);

impl Memory for Fatal {
    fn region(&self) -> Region {
        self.0.region()
    }
}

impl Drop for Fatal {
    fn drop(&mut self) {
        die()
    }
}

/// A toy's span, as the CPU reaches it.
pub fn on_host(span: Span) -> Span {
    Span::new(Region::of_host(span.device_address() as usize), span.len)
}

/// It copies only when it is waited for, so a wait that returns early always shows.
struct LazyQueue {
    flaw: Flaw,
    copies: Vec<(Span, Span)>,
}

impl LazyQueue {
    fn drain(&mut self) -> Result<()> {
        // SAFETY: the spans are valid until a wait has returned.
        self.copies
            .drain(..)
            .try_for_each(|(from, to)| unsafe { HostQueue.copy(on_host(from), on_host(to)) })
    }

    /// Leaves the last bytes of large copies to the host undone, as a chip that is still busy would.
    fn drain_most(&mut self) -> Result<()> {
        for (from, to) in
            self.copies.iter_mut().filter(|(_, to)| to.region.host != 0 && to.len > 2 << 20)
        {
            (*from, *to) = (from.part(0, from.len - 8), to.part(0, to.len - 8));
        }
        self.drain()
    }
}

// SAFETY: as for `FlawedChip`.
unsafe impl Queue for LazyQueue {
    unsafe fn copy(&mut self, source: Span, destination: Span) -> Result<()> {
        self.copies.push((source, destination));
        Ok(())
    }

    fn finish(&mut self) -> Result<()> {
        if self.flaw == Flaw::EarlyFinish { self.drain_most() } else { self.drain() }
    }

    fn fence(&mut self) -> Result<bool> {
        Ok(true)
    }

    fn await_fence(&mut self) -> Result<()> {
        if self.flaw == Flaw::EarlyFence { self.drain_most() } else { self.drain() }
    }

    unsafe fn fill(&mut self, destination: Span, pattern: &[u8]) -> Result<()> {
        self.drain()?;
        let mut span = on_host(destination);
        if self.flaw == Flaw::OverlongFill && pattern.len() == 2 {
            span.len = span.len.next_multiple_of(4);
        }
        // SAFETY: the caller's promise; the suite leaves room after its 16-bit fills.
        unsafe { HostQueue.fill(span, pattern) }
    }

    fn native_stream(&self) -> Result<usize> {
        if self.flaw == Flaw::HangsOnNativeStream {
            hang();
        }
        HostQueue.native_stream()
    }
}
