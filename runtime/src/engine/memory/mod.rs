//! What the scheduler knows of buffers: their lives, who last used each byte, and the application's
//! own views and transfers.

pub(super) mod buffers;
pub(super) mod holds;
pub(super) mod tracker;
