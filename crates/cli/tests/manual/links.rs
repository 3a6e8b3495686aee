//! Every relative link leads somewhere, and every page and picture is led to.

use std::path::{Path, PathBuf};

use crate::page::{CHECKOUT, Page, files};

fn locate(path: &Path) -> Option<PathBuf> {
    Path::new(CHECKOUT).join(path).canonicalize().ok()
}

/// The file that a link leads to, if that exists and has the link's anchor.
fn follow(from: &Page, link: &str, pages: &[Page]) -> Option<PathBuf> {
    let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
    let target = locate(&if file.is_empty() { from.path.clone() } else { from.path.with_file_name("").join(file) })?;
    let page = pages.iter().find(|page| locate(&page.path).as_ref() == Some(&target));
    (anchor.is_empty() || page?.anchors.iter().any(|it| it == anchor)).then_some(target)
}

#[test]
fn links_resolve_and_reach_every_file() {
    let (pages, mut reached, mut faults) = (Page::all(), Vec::new(), Vec::new());
    for page in &pages {
        for link in page.links.iter().filter(|link| !link.contains("://")) {
            match follow(page, link, &pages) {
                Some(target) => reached.extend((!link.starts_with('#')).then_some(target)),
                None => faults.push(format!("{}: {link} leads nowhere", page.path.display())),
            }
        }
    }
    let orphans = files(Path::new("docs")).into_iter().filter(|file| !reached.contains(&locate(file).unwrap()));
    faults.extend(orphans.map(|file| format!("nothing links to {}", file.display())));
    assert!(faults.is_empty(), "{faults:#?}");
}

#[test]
fn a_missing_file_or_anchor_leads_nowhere() {
    let pages = [Page::parse("## Why `run`, then?", "README.md".into())];
    let links = ["#why-run-then", "README.md#why-run-then", "Cargo.toml", "#why", "Cargo.toml#why-run-then", "gone.md"];
    assert_eq!(links.map(|link| follow(&pages[0], link, &pages).is_some()), [true, true, true, false, false, false]);
}
