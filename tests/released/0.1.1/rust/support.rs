//! Waiting under a deadline, and looking at errors.

use std::future::Future;
use std::sync::Arc;
use std::task::{Poll, Wake, Waker};
use std::time::{Duration, Instant};

use chipfork::{Builder, Code, Cpu, Error, GroupTask, Result, Runtime, Task};

pub type Checked = std::result::Result<(), Box<dyn std::error::Error>>;

pub const PATIENCE: Duration = Duration::from_secs(60);

pub fn chips(count: usize) -> Builder {
    Runtime::builder().chips(Cpu, count).start_timeout(PATIENCE).stop_grace(PATIENCE)
}

pub fn done<R>(task: Result<Task<R>>) -> Result<R> {
    task?.wait_timeout(PATIENCE)
}

pub fn all_done<R>(task: Result<GroupTask<R>>) -> Result<Vec<R>> {
    task?.wait_timeout(PATIENCE)
}

#[track_caller]
pub fn fails<T>(outcome: Result<T>, code: Code) -> Error {
    let Err(error) = outcome else { panic!("it succeeded, and should give {code}") };
    assert_eq!(error.code(), code, "{error}");
    error
}

pub fn block_on<F: Future + Send>(future: F) -> F::Output {
    struct Unpark(std::thread::Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let waker = Waker::from(Arc::new(Unpark(std::thread::current())));
    let (mut future, began) = (std::pin::pin!(future), Instant::now());
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut std::task::Context::from_waker(&waker)) {
            return output;
        }
        std::thread::park_timeout(PATIENCE);
        assert!(began.elapsed() < PATIENCE, "the future was never woken");
    }
}
