//! Whole messages with descriptors attached, between two processes.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};

use crate::above_stdio;

/// The longest message.
pub const MAX_FRAME_BYTES: usize = 64 << 10;
const MAX_DESCRIPTORS: usize = 8;

/// One end of a connection. Sends from several threads never interleave.
#[derive(Debug)]
pub struct Socket(OwnedFd);

/// One message.
#[derive(Debug)]
pub struct Frame {
    /// Its contents; never empty.
    pub bytes: Vec<u8>,
    /// Its descriptors. Those that the receiver had no room for are missing.
    pub fds: Vec<OwnedFd>,
}

impl Socket {
    /// Both ends of a new connection.
    pub fn pair() -> io::Result<(Self, Self)> {
        let (one, other) = rustix::net::socketpair(
            AddressFamily::UNIX,
            SocketType::SEQPACKET,
            SocketFlags::CLOEXEC,
            None,
        )?;
        Ok((Self(above_stdio(one)?), Self(above_stdio(other)?)))
    }

    /// Sends a message, waiting for room.
    pub fn send(&self, bytes: &[u8], fds: &[BorrowedFd<'_>]) -> io::Result<()> {
        self.send_with(bytes, fds, SendFlags::empty())
    }

    /// Sends a message, or fails with `WouldBlock`.
    pub fn try_send(&self, bytes: &[u8], fds: &[BorrowedFd<'_>]) -> io::Result<()> {
        self.send_with(bytes, fds, SendFlags::DONTWAIT)
    }

    fn send_with(&self, bytes: &[u8], fds: &[BorrowedFd<'_>], flags: SendFlags) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        let attached = fds.is_empty() || control.push(SendAncillaryMessage::ScmRights(fds));
        // The buffer's padding may take a few more descriptors than the receiver's is sure to.
        let fits = attached && fds.len() <= MAX_DESCRIPTORS && bytes.len() <= MAX_FRAME_BYTES;
        if !fits || bytes.is_empty() {
            return Err(Errno::MSGSIZE.into());
        }
        let flags = flags | SendFlags::NOSIGNAL;
        retry_on_intr(|| {
            rustix::net::sendmsg(&self.0, &[IoSlice::new(bytes)], &mut control, flags)
        })?;
        Ok(())
    }

    /// Waits for a message. `None` means that the other end is closed.
    pub fn receive(&self) -> io::Result<Option<Frame>> {
        self.receive_with(RecvFlags::empty())
    }

    /// As [`Self::receive`], but fails with `WouldBlock` instead of waiting.
    pub fn try_receive(&self) -> io::Result<Option<Frame>> {
        self.receive_with(RecvFlags::DONTWAIT)
    }

    fn receive_with(&self, flags: RecvFlags) -> io::Result<Option<Frame>> {
        let peek = flags | RecvFlags::PEEK | RecvFlags::TRUNC;
        let len = loop {
            match rustix::net::recv(&self.0, &mut [0u8; 0], peek) {
                // A reset is reported once, ahead of the messages that were sent before it.
                Err(Errno::INTR | Errno::CONNRESET) => {}
                peeked => break peeked?.1,
            }
        };
        if len == 0 {
            return Ok(None);
        }
        let mut bytes = vec![0; len.min(MAX_FRAME_BYTES)];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = flags | RecvFlags::CMSG_CLOEXEC;
        let received = loop {
            match rustix::net::recvmsg(
                &self.0,
                &mut [IoSliceMut::new(&mut bytes)],
                &mut control,
                flags,
            ) {
                Err(Errno::INTR | Errno::CONNRESET) => {}
                received => break received?,
            }
        };
        let mut fds = Vec::new();
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = message {
                fds.extend(rights.filter_map(|fd| above_stdio(fd).ok()));
            }
        }
        if received.flags.contains(ReturnFlags::TRUNC) {
            return Err(Errno::MSGSIZE.into());
        }
        Ok(Some(Frame { bytes, fds }))
    }
}

impl From<OwnedFd> for Socket {
    fn from(fd: OwnedFd) -> Self {
        Self(fd)
    }
}

impl From<Socket> for OwnedFd {
    fn from(socket: Socket) -> Self {
        socket.0
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
