//! The data file: a line of JSON for each row, with its latest figures and the run that they came from.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::harness::notes::Figures;

#[derive(Serialize, Deserialize)]
pub struct Record {
    pub row: String,
    pub figures: Figures,
    pub rounds: u16,
    pub seconds: f64,
    pub machine: String,
}

impl Record {
    pub fn figure(&self, name: &str) -> Result<f64> {
        self.figures.get(name).copied().with_context(|| format!("the row {} has no figure `{name}`", self.row))
    }

    /// What the Unix socket gains over the kernel's TCP, if the row has that side.
    pub fn unix_ratio(&self) -> Option<f64> {
        Some(self.figures.get("unix")? / self.figures.get("kernel")?)
    }

    /// `label`, with a warning if the bytes did not take the route that the row claims.
    pub fn name(&self, label: &str) -> String {
        if self.figures.contains_key("unproven") { format!("{label} (unproven)") } else { label.into() }
    }
}

pub struct Records(BTreeMap<String, Record>);

impl Records {
    pub fn parse(text: &str) -> Result<Self> {
        let mut records = Self(BTreeMap::new());
        for record in serde_json::Deserializer::from_str(text).into_iter() {
            records.insert(record.context("the recorded figures are damaged")?);
        }
        Ok(records)
    }

    pub fn text(&self) -> Result<String> {
        self.0.values().map(|record| Ok(serde_json::to_string(record)? + "\n")).collect()
    }

    pub fn insert(&mut self, record: Record) {
        self.0.insert(record.row.clone(), record);
    }

    pub fn get(&self, row: &str) -> Result<&Record> {
        self.0.get(row).with_context(|| format!("the row {row} has no figures: run its suite with --record"))
    }

    pub fn machines(&self) -> BTreeSet<&str> {
        self.0.values().map(|record| record.machine.as_str()).collect()
    }
}

#[test]
fn a_new_run_replaces_only_its_own_rows() {
    let line = |row, ratio| {
        format!(r#"{{"row":"{row}","figures":{{"ratio":{ratio}}},"rounds":3,"seconds":0.5,"machine":"M"}}"#) + "\n"
    };
    let mut records = Records::parse(&(line("a", 1.5) + &line("b", 2.5))).unwrap();
    records.insert(serde_json::from_str(&line("a", 3.5)).unwrap());
    assert_eq!(records.text().unwrap(), line("a", 3.5) + &line("b", 2.5));
}
