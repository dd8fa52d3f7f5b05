//! Sends and receives, in every order that their rules allow.

use std::collections::VecDeque;

use chipfork::{Context, Received, Result};
use fastrand::Rng;
use serde::{Deserialize, Serialize};

use crate::on_one_to_nine_ranks;

const TAGS: [u32; 3] = [0, 7, u32::MAX];
/// Neighbours of 64 KiB, up to which a send does not wait, and more than is staged at a time.
const LENS: [usize; 10] = [0, 1, 1, 2, 7, 255, 1001, 16_384, 16_385, 300_007];
const UNWRITTEN: u32 = u32::MAX;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Message {
    id: u32,
    from: usize,
    to: usize,
    tag: u32,
    len: usize,
}

impl Message {
    fn contents(self) -> Vec<u32> {
        let period = Vec::from_iter((0..251).map(|index| self.id << 8 | index));
        let mut contents = period.repeat(self.len.div_ceil(period.len()));
        contents.truncate(self.len);
        contents
    }

    fn room(self) -> Vec<u32> {
        vec![UNWRITTEN; self.len + self.id as usize % 3]
    }

    fn check(self, data: &[u32], received: Received) {
        assert_eq!((received.source, received.count), (self.from, self.len), "{self:?}");
        assert!(data[..self.len] == self.contents(), "{self:?} has other contents");
        assert!(data[self.len..].iter().take(3).all(|word| *word == UNWRITTEN), "{self:?}");
    }
}

/// The ranks that talk, in their subset's order; their messages; and a seed.
type Plan = (Vec<usize>, Vec<Message>, u64);

#[derive(Clone, Copy, Serialize, Deserialize)]
enum Manner {
    /// All ranks go through the messages in one order.
    Blocking,
    /// Each rank starts all its sends, and then receives in an order of its own.
    Shuffled,
    /// Each rank starts all its receives and sends, and then waits for them backwards.
    Requests,
    /// As `Shuffled`, without naming the senders.
    FromAny,
}

impl chipfork::Value for Manner {}

fn talk(context: &Context<'_>, manner: Manner, (members, messages, seed): Plan) -> Result<()> {
    let Some(rank) = members.iter().position(|member| *member == context.rank()) else {
        return Ok(());
    };
    let comm = context.comm().subset(&members)?;
    let mut incoming = VecDeque::from_iter(messages.iter().copied().filter(|it| it.to == rank));
    let (mut rng, mut sends, mut receives) = (Rng::with_seed(seed ^ rank as u64), vec![], vec![]);
    let receive = |message: Message| {
        let mut data = message.room();
        comm.recv(&mut data, message.from, message.tag).map(|got| message.check(&data, got))
    };
    if let Manner::Requests = manner {
        for message in incoming.drain(..) {
            receives.push((message, comm.irecv(message.room(), message.from, message.tag)?));
        }
    }
    for message in messages {
        let is_blocking = matches!(manner, Manner::Blocking);
        if message.from == rank && is_blocking && message.to != rank {
            comm.send(&message.contents(), message.to, message.tag)?;
        } else if message.from == rank {
            sends.push(comm.isend(message.contents(), message.to, message.tag)?);
        }
        if message.to == rank && is_blocking {
            receive(incoming.pop_front().unwrap())?;
        }
    }
    while !incoming.is_empty() {
        let Message { from, tag, .. } = incoming[rng.usize(..incoming.len())];
        let longest = incoming.iter().map(|message| message.len).max().unwrap();
        let mut oldest_from = |from| {
            let oldest = incoming.iter().position(|it| (it.from, it.tag) == (from, tag));
            incoming.remove(oldest.expect("such a message was sent")).unwrap()
        };
        if let Manner::FromAny = manner {
            let mut data = vec![UNWRITTEN; longest];
            let received = comm.recv(&mut data, None, tag)?;
            oldest_from(received.source).check(&data, received);
        } else {
            receive(oldest_from(from))?;
        }
    }
    for (message, request) in receives.into_iter().rev() {
        request.finish().map(|(data, received)| message.check(&data, received))?;
    }
    sends.iter().try_for_each(|request| request.wait().map(drop))
}

fn check(manner: Manner) {
    on_one_to_nine_ranks(|rig, group, rng| {
        let (ranks, kernel) = (group.chips().len(), rig.kernel(talk).unwrap());
        for talkers in [ranks, rng.usize(1..=ranks)] {
            let mut members = Vec::from_iter(0..ranks);
            rng.shuffle(&mut members);
            members.truncate(talkers);
            let messages = Vec::from_iter((0..40).map(|id| {
                let (from, to) = (rng.usize(..talkers), rng.usize(..talkers));
                Message {
                    id,
                    from,
                    to,
                    tag: rng.choice(TAGS).unwrap(),
                    len: rng.choice(LENS).unwrap(),
                }
            }));
            let plan: Plan = (members, messages, rng.u64(..));
            group.submit(&kernel, vec![(manner, plan); ranks]).unwrap().wait().unwrap();
        }
    });
}

#[test]
fn blocking_sends_meet_their_receives() {
    check(Manner::Blocking);
}

#[test]
fn messages_are_matched_by_sender_and_tag_and_keep_their_order() {
    check(Manner::Shuffled);
}

#[test]
fn requests_finish_in_whatever_order_they_are_awaited() {
    check(Manner::Requests);
}

#[test]
fn a_receive_from_any_rank_gets_each_message_once() {
    check(Manner::FromAny);
}
