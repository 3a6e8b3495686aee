//! The request handler: chooses a response and queues it.

use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::sync::Arc;
use std::time::SystemTime;

use httpdate::HttpDate;

use super::conditions::{self, Verdict};
use super::outbox::Outbox;
use super::request::{After, Request};
use super::status::Refusal;
use super::{ranges, target};
use crate::files::{Dates, Document, Found, Site};

/// One response in the making.
pub struct Response<'a> {
    pub outbox: &'a mut Outbox,
    pub after: After,
    /// False for HEAD.
    pub has_body: bool,
}

impl Response<'_> {
    /// Answers `request`, and says what then becomes of the connection.
    pub fn answer(mut self, request: &Request, site: &Site) -> After {
        if let Err(refusal) = self.serve(request, site) {
            // Closing gives a descriptor back.
            if refusal == Refusal::SHORTAGE {
                self.after = After::Linger;
            }
            self.refuse(refusal);
        }
        self.after
    }

    pub fn refuse(&mut self, refusal: Refusal) {
        let fields = match refusal {
            Refusal::METHOD => "Allow: GET, HEAD\r\n",
            Refusal::SHORTAGE | Refusal::CHANGING => "Retry-After: 1\r\n",
            _ => "",
        };
        self.explain(refusal.status, fields, refusal.cause);
    }

    fn serve(&mut self, request: &Request, site: &Site) -> Result<(), Refusal> {
        match request.method {
            "GET" | "HEAD" => {}
            "POST" | "PUT" | "PATCH" | "DELETE" | "CONNECT" | "OPTIONS" | "TRACE" => return Err(Refusal::METHOD),
            _ => return Err(Refusal::UNKNOWN_METHOD),
        }
        let (path, query) = target::split(request.target)?;
        let document = match site.cached(path) {
            Some(document) => document,
            None => {
                let name = target::decode(path)?;
                match site.load(path, &name)? {
                    Found::Document(document) => document,
                    Found::Folder => {
                        let location = format!("Location: {}\r\n", target::folder_location(&name, query));
                        self.explain("301 Moved Permanently", &location, "this is a folder");
                        return Ok(());
                    }
                }
            }
        };
        if request.is_qualified {
            return self.qualified(request, &document, &site.dates);
        }
        self.whole(&document);
        Ok(())
    }

    fn qualified(&mut self, request: &Request, document: &Arc<Document>, dates: &Dates) -> Result<(), Refusal> {
        match conditions::evaluate(request, document, dates) {
            Verdict::Failed => return Err(Refusal::PRECONDITION),
            Verdict::NotModified => self.head("304 Not Modified", &document.validators()),
            Verdict::Proceed => {
                let field = request.only_value("range");
                let field = field.filter(|_| self.has_body && conditions::allows_ranges(request, document, dates));
                match field.and_then(|field| ranges::select(field, document.len)).as_deref() {
                    None => self.whole(document),
                    Some([]) => {
                        let fields = format!("Content-Range: bytes */{}\r\n", document.len);
                        self.explain(Refusal::RANGE.status, &fields, Refusal::RANGE.cause);
                    }
                    Some([range]) => self.part(document, range),
                    Some(ranges) => self.parts(document, ranges),
                }
            }
        }
        Ok(())
    }

    /// Unless a `Connection` field has to go in, this is one unbroken span of the document's image.
    fn whole(&mut self, document: &Arc<Document>) {
        let body = document.in_image(&(0..if self.has_body { document.len } else { 0 }));
        match self.connection_field() {
            "" => self.outbox.push_span(document, 0..body.end),
            field => {
                let blank_line = body.start - 2;
                self.outbox.push_span(document, 0..blank_line);
                self.outbox.push_text(field);
                self.outbox.push_span(document, blank_line..body.end);
            }
        }
    }

    fn part(&mut self, document: &Arc<Document>, range: &Range<u64>) {
        self.partial_head(document, &part_fields(document, range), range.end - range.start);
        self.outbox.push_span(document, document.in_image(range));
    }

    fn parts(&mut self, document: &Arc<Document>, ranges: &[Range<u64>]) {
        // Unpredictable, so that no file holds it.
        let boundary = format!("{:016x}", RandomState::new().hash_one(()));
        let opening = |range| format!("\r\n--{boundary}\r\n{}\r\n", part_fields(document, range));
        let parts: Vec<_> = ranges.iter().map(|range| (opening(range), document.in_image(range))).collect();
        let closing = format!("\r\n--{boundary}--\r\n");
        let len: u64 = parts.iter().map(|(opening, span)| opening.len() as u64 + span.end - span.start).sum();
        let fields = format!("Content-Type: multipart/byteranges; boundary={boundary}\r\n");
        self.partial_head(document, &fields, len + closing.len() as u64);
        for (opening, span) in parts {
            self.outbox.push_text(opening);
            self.outbox.push_span(document, span);
        }
        self.outbox.push_text(closing);
    }

    fn partial_head(&mut self, document: &Document, fields: &str, len: u64) {
        self.head("206 Partial Content", &format!("{}{fields}Content-Length: {len}\r\n", document.validators()));
    }

    /// A response with a line of text for a body. Nothing from the request goes into that.
    fn explain(&mut self, status: &str, fields: &str, cause: &str) {
        let body = format!("{status}: {cause}\n");
        self.head(status, &format!("{fields}Content-Type: text/plain\r\nContent-Length: {}\r\n", body.len()));
        if self.has_body {
            self.outbox.push_text(body);
        }
    }

    fn head(&mut self, status: &str, fields: &str) {
        let (date, connection) = (HttpDate::from(SystemTime::now()), self.connection_field());
        self.outbox.push_text(format!("HTTP/1.1 {status}\r\nDate: {date}\r\n{fields}{connection}\r\n"));
    }

    fn connection_field(&self) -> &'static str {
        match self.after {
            After::Persist => "",
            After::KeepAlive => "Connection: keep-alive\r\n",
            After::Close | After::Linger => "Connection: close\r\n",
        }
    }
}

fn part_fields(document: &Document, range: &Range<u64>) -> String {
    let (first, last) = (range.start, range.end - 1);
    format!("Content-Type: {}\r\nContent-Range: bytes {first}-{last}/{}\r\n", document.media_type, document.len)
}
