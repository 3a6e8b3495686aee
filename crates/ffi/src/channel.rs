//! Channels of pointers. One handle is both ends.

use std::ffi::c_int;

use libc::{EINVAL, EPIPE};
use tollfree::sync::{self, Receiver, Sender};

use crate::arguments::{Opaque, Out, free_shared, given, shared};
use crate::failure::refuse;
use crate::locks::ShortLock;
use crate::outcome::{shared_handle, status};
use crate::waits::waiting;

export!(tollfree_channel_new, tollfree_channel_free, tollfree_channel_close);
export!(tollfree_channel_send, tollfree_channel_receive);

pub struct Channel {
    /// `None` once it is closed. Each send has a clone, so receivers see the end only after those under way.
    sender: ShortLock<Option<Sender<Opaque>>>,
    pub receiver: Receiver<Opaque>,
}

extern "C" fn tollfree_channel_new(capacity: usize) -> *mut Channel {
    shared_handle(|| {
        if !(1..=isize::MAX as usize).contains(&capacity) {
            return refuse(EINVAL, format!("a channel cannot have a capacity of {capacity}"));
        }
        let (sender, receiver) = sync::channel(capacity);
        Ok(Channel { sender: ShortLock::new(Some(sender)), receiver })
    })
}

unsafe extern "C" fn tollfree_channel_free(channel: *const Channel) -> c_int {
    free_shared(channel, "channel")
}

extern "C" fn tollfree_channel_close(channel: Option<&Channel>) -> c_int {
    status(|| {
        // The sender is dropped after the unlock: a receiver that sees the end may free the channel at once.
        let _sender = given(channel, "channel")?.sender.lock().take();
        Ok(())
    })
}

extern "C" fn tollfree_channel_send(channel: Option<&Channel>, value: Opaque) -> c_int {
    status(|| {
        let Some(sender) = given(channel, "channel")?.sender.lock().clone() else {
            return refuse(EPIPE, "the channel is closed");
        };
        waiting(|| Ok(tollfree_fiber::send_within_turn(&sender, value)?))
    })
}

unsafe extern "C" fn tollfree_channel_receive(channel: *const Channel, value: Out<Opaque>) -> c_int {
    status(|| {
        let (channel, value) = (shared(channel, "channel")?, given(value, "value")?);
        value.write(waiting(|| channel.receiver.recv())?);
        Ok(())
    })
}
