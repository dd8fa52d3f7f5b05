//! Transfers for async code. Each is one copy, so dropping its future never leaves half of one.
#![allow(unsafe_code)]

use super::host::staging_shm_async;
use crate::engine::Route;
use crate::{Access, Arg, Buffer, Pod, Result, Task};

impl<T: Pod> Buffer<T> {
    /// Awaits a moment at which `access` to this range would wait for nothing, so that a
    /// [view](Self::read) can be taken without blocking. Tasks that are submitted meanwhile count too.
    ///
    /// # Errors
    /// As [`Self::wait_timeout`], and `BUFFER_BUSY` if a view is in the way.
    pub async fn ready(&self, access: Access) -> Result<()> {
        self.allocation.until_free(self.owner_endpoint(), &self.arg(access)).await
    }

    /// As [`Self::to_vec`], for async code.
    ///
    /// # Errors
    /// As [`Self::download_async`].
    pub async fn to_vec_async(&self) -> Result<Vec<T>> {
        let mut elements = self.empty_vec()?;
        self.download_async_with(|all| elements.extend_from_slice(all)).await?;
        Ok(elements)
    }

    /// As [`Self::download`], for async code. Only the last poll writes to `destination`.
    ///
    /// # Errors
    /// Also `OUT_OF_MEMORY` if the range must be staged, as device memory is, and the arena has no
    /// room for all of it.
    pub async fn download_async(&self, destination: &mut [T]) -> Result<()> {
        self.check_len(destination.len())?;
        self.download_async_with(|all| destination.copy_from_slice(all)).await
    }

    /// As [`Self::upload`], for async code. If the future is dropped, later tasks see either all of
    /// `source` or none of it.
    ///
    /// # Errors
    /// As [`Self::download_async`], but never `UPSTREAM_FAILED`.
    pub async fn upload_async(&self, source: &[T]) -> Result<()> {
        self.check_len(source.len())?;
        let stream = match self.route(Access::Write).await? {
            Route::Staged(stream) => stream,
            Route::InPlace(hold) => {
                // SAFETY: a held host range of this length, which no task or view uses.
                unsafe { hold.start().cast::<T>().copy_from(source.as_ptr(), self.len) };
                return self.mark_valid();
            }
        };
        let staging = staging_shm_async(&self.allocation.core, self.len).await?;
        staging.upload(source)?;
        self.copy_on(stream, Access::Write, staging.arg(Access::Read)).await
    }

    async fn download_async_with(&self, take: impl FnOnce(&[T])) -> Result<()> {
        let stream = match self.route(Access::Read).await? {
            Route::Staged(stream) => stream,
            Route::InPlace(hold) => {
                // SAFETY: a held host range of this length, which no task or view writes.
                take(unsafe { std::slice::from_raw_parts(hold.start().cast(), self.len) });
                return Ok(());
            }
        };
        let staging = staging_shm_async::<T>(&self.allocation.core, self.len).await?;
        self.copy_on(stream, Access::Read, staging.arg(Access::Write)).await?;
        staging.read_for_transfer().map(|all| take(&all))
    }

    async fn route(&self, access: Access) -> Result<Route<'_>> {
        if self.owner().is_some() {
            self.allocation.core.check_open()?;
        }
        self.allocation.route(self.owner_endpoint(), self.arg(access)).await
    }

    async fn copy_on(&self, stream: usize, access: Access, staging: Arg) -> Result<()> {
        let own = (self.owner_endpoint(), self.arg(access));
        Task::new(self.allocation.submit_copy(own, stream, staging).await?).await
    }
}
