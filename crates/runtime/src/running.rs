//! What the clients of a running group share, and making one of them.

use std::io;
use std::sync::Arc;

use tollfree_fiber::{Schedule, SchedulerGroup, policy_for};

use crate::client::Client;
use crate::counters::ClientCounts;
use crate::error::explain;
use crate::layout::Layout;
use crate::page::GroupPage;
use crate::redirect::{self, Sets};

pub struct Running {
    pub layout: Layout,
    pub page: Option<GroupPage>,
    pub schedulers: Arc<SchedulerGroup>,
    pub schedule: Schedule,
    pub redirected: Sets,
}

impl Running {
    /// Makes a client for the calling thread. It has yet to [follow the schedule](Self::follow_schedule).
    pub fn new_client(&self, index: usize, counts: ClientCounts) -> io::Result<Client> {
        let set_up = |mut client: Client| client.scheduler.report_overflows().map(|()| client);
        let client = Client::new(&self.layout, counts).and_then(set_up);
        let mut client = client.map_err(|error| explain(format_args!("cannot set up client {index}"), error))?;
        let on_epoll = client.backend.uring().is_none();
        client.row = self.page.as_ref().and_then(|page| page.client_row(index, &self.layout, on_epoll));
        redirect::set_up(&mut client, self.redirected)?;
        Ok(client)
    }

    /// This runs the program's code.
    pub fn follow_schedule(&self, client: &mut Client, index: usize) -> io::Result<()> {
        policy_for(&self.schedule, index)?.into_iter().for_each(|policy| client.scheduler.follow(policy));
        Ok(())
    }
}
