//! Starting nodes from a program.

use std::ffi::OsString;
use std::io::{Error, ErrorKind, Result, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStdin, Command, ExitStatus, Stdio};
use std::{env, iter};

use tollfree_rma::port::{self, SPAWNED};
use tollfree_rma::rpc::Client;
use tollfree_runtime::blocking;

use crate::cause::{Cause, invalid};
use crate::job::Job;
use crate::join::wait_briefly;
use crate::service::{self, RESERVE};
use crate::{shell, words};

/// A node that this one has started. Dropping this leaves it running.
pub struct Spawned {
    node: usize,
    /// It is taken only to be dropped.
    child: Option<Child>,
    /// A node behind a shell ends when this is closed.
    lifeline: Option<ChildStdin>,
}

impl Job {
    /// Starts `program` on this host as a new node, and waits until it has joined. Node 0 must still be there.
    ///
    /// # Errors
    ///
    /// If the program ends before it calls [`Job::join`], the text has its status. After a deadline, it is killed.
    pub fn spawn(&self, program: &mut Command) -> Result<Spawned> {
        let (node, variables) = self.reserve()?;
        if !program.get_envs().any(|(name, _)| name == "TOLLFREE_LISTEN") {
            program.env_remove("TOLLFREE_LISTEN");
        }
        program.env_remove("TOLLFREE_ROOT").env_remove("TOLLFREE_JOB").envs(variables);
        self.admit(Spawned { node, child: Some(start(program)?), lifeline: None })
    }

    /// As [`spawn`](Self::spawn), on the host that `login` leads to, such as `ssh -o BatchMode=yes HOST`.
    ///
    /// `login` gets the word `sh` as its last argument, and the job's secret on its input. Of `program`, only the
    /// arguments, the directory and the variables that were set count. That node ends if this process does.
    ///
    /// # Errors
    ///
    /// `InvalidInput` if node 0 does not listen for other hosts, and those of `spawn`.
    pub fn spawn_over(&self, mut login: Command, program: &Command) -> Result<Spawned> {
        if self.node.engine()?.address(0)?.is_none() {
            return Err(invalid("a node on another host needs node 0 to listen: start that with TOLLFREE_LISTEN"));
        }
        let (node, own) = self.reserve()?;
        let secret = env::var_os("TOLLFREE_SECRET").map(|secret| ("TOLLFREE_SECRET".to_owned(), secret));
        let given = program.get_envs().filter_map(|(name, value)| Some((name.to_string_lossy().into(), value?.into())));
        let unset = ("TOLLFREE_LISTEN".to_owned(), OsString::new());
        let variables: Vec<(String, OsString)> = secret.into_iter().chain([unset]).chain(given).chain(own).collect();
        if let Some((name, _)) = variables.iter().find(|(name, _)| !shell::is_variable(name)) {
            return Err(invalid(format!("{name:?} is not the name of a variable")));
        }
        let words: Vec<_> = iter::once(program.get_program()).chain(program.get_args()).map(Into::into).collect();
        let dir = program.get_current_dir().map_or_else(env::current_dir, |dir| Ok(dir.into()))?;
        let script = shell::script(None, &dir, &variables, &words);
        // The script ends its whole process group.
        let mut child = start(login.arg("sh").stdin(Stdio::piped()).process_group(0))?;
        let mut lifeline = child.stdin.take();
        // If the write fails, the login has ended, and its status says why.
        let _ = blocking(|| lifeline.as_mut().map(|input| input.write_all(&script)));
        self.admit(Spawned { node, child: Some(child), lifeline })
    }

    /// A new node's number, and its variables.
    fn reserve(&self) -> Result<(usize, Vec<(String, OsString)>)> {
        let reply = Client::connect(&self.address(0, service::NAME)?).and_then(|it| it.call(&words::pack(&[RESERVE])));
        let engine = self.node.engine()?;
        let reply = reply.map_err(|error| engine.departure(0).map_or(error, |cause| cause.clone().into()))?;
        let [node] = words::take(&mut &reply[..])?;
        let variables = [
            (SPAWNED, Some("1".to_owned())),
            ("TOLLFREE_NODE", Some(node.to_string())),
            ("TOLLFREE_NODES", Some((node + 1).to_string())),
            ("TOLLFREE_JOB", self.node.rank.job_id.clone()),
            ("TOLLFREE_ROOT", engine.address(0)?.map(|root| root.to_string())),
        ];
        let variables = variables.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?.into())));
        Ok((node as usize, variables.collect()))
    }

    fn admit(&self, mut spawned: Spawned) -> Result<Spawned> {
        let (node, mut status) = (spawned.node, None);
        loop {
            // A last wait follows the end of its process, since what it sent may still be on its way.
            match (wait_briefly(&self.node, |engine| engine.has_joined(node).then_some(())), status) {
                (Ok(Some(())), _) => return Ok(spawned),
                (Ok(None), None) => status = spawned.child().try_wait()?,
                (Ok(None), Some(status)) => {
                    let what = format!("ended before it joined the job, with {status}");
                    return Err(Cause::new(ErrorKind::ConnectionReset, node, what).into());
                }
                (Err(error), _) => return spawned.kill().and(Err(error)),
            }
        }
    }
}

fn start(command: &mut Command) -> Result<Child> {
    let program = command.get_program().to_owned();
    command.spawn().map_err(|error| Error::new(error.kind(), format!("cannot start {program:?}: {error}")))
}

impl Spawned {
    /// Its number.
    pub fn node(&self) -> usize {
        self.node
    }

    /// Its process, or that of its login.
    pub fn child(&mut self) -> &mut Child {
        self.child.as_mut().expect("it is there until this is dropped")
    }

    /// Ends it: by SIGKILL on this host, and behind a login by SIGTERM, and SIGKILL at most five seconds later.
    pub fn kill(&mut self) -> Result<()> {
        self.lifeline.take().map_or_else(|| self.child().kill(), |_| Ok(()))
    }

    /// Waits until its process has ended. No deadline cuts that short.
    pub fn wait(&mut self) -> Result<ExitStatus> {
        let child = self.child();
        blocking(|| child.wait())
    }
}

impl Drop for Spawned {
    fn drop(&mut self) {
        let (child, lifeline) = (self.child.take(), self.lifeline.take());
        if let Some(mut child) = child
            && matches!(child.try_wait(), Ok(None))
        {
            // Without the thread, the process only stays a zombie.
            let _ = port::spawn_thread("tollfree-reap", move || drop((child.wait(), lifeline)));
        }
    }
}
