//! An executor made by hand.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::task::{Context, Poll, Wake, Waker};

use chipfork_tests::PATIENCE;

/// The least that an executor can be: it polls again only when woken.
pub struct Executor {
    waker: Waker,
    wakes: Receiver<()>,
}

struct Alarm(Sender<()>);

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        let _ = self.0.send(());
    }
}

impl Executor {
    pub fn new() -> Self {
        let (sender, wakes) = channel();
        Self { waker: Arc::new(Alarm(sender)).into(), wakes }
    }

    pub fn poll<F: Future + Unpin>(&self, future: &mut F) -> Poll<F::Output> {
        Pin::new(future).poll(&mut Context::from_waker(&self.waker))
    }

    #[track_caller]
    pub fn await_wake(&self) {
        self.wakes.recv_timeout(PATIENCE).expect("it is woken");
    }

    pub fn block_on<F: Future + Unpin>(&self, mut future: F) -> F::Output {
        loop {
            if let Poll::Ready(output) = self.poll(&mut future) {
                return output;
            }
            self.await_wake();
        }
    }

    /// The output of a pending `future`, which `event` must wake.
    #[track_caller]
    pub fn after<F: Future + Unpin>(&self, mut future: F, event: impl FnOnce(&F)) -> F::Output {
        assert!(self.poll(&mut future).is_pending());
        event(&future);
        self.await_wake();
        self.block_on(future)
    }
}
