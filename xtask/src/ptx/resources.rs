//! Condenses the log of `ptxas -v` to one line a kernel.

use std::fmt;

/// Lines of the log that say nothing worth showing.
const NOISE: [&str; 3] = ["bytes gmem", "Compiling entry", "Compile time"];

/// What one function needs. Shared memory is the static part alone.
#[derive(Default)]
struct Usage<'a> {
    name: &'a str,
    registers: u32,
    shared_bytes: u32,
    stack_bytes: u32,
    spill_bytes: u32,
}

impl Usage<'_> {
    /// Takes the figures from a line such as `Used 12 registers, used 1 barriers, 256 bytes smem`.
    fn read(&mut self, line: &str) {
        let fields = [
            (" registers", &mut self.registers),
            (" bytes smem", &mut self.shared_bytes),
            (" bytes stack frame", &mut self.stack_bytes),
            (" bytes spill stores", &mut self.spill_bytes),
        ];
        for (unit, field) in fields {
            *field = number_before(line, unit).unwrap_or(*field);
        }
    }
}

impl fmt::Display for Usage<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, registers, shared_bytes, stack_bytes, spill_bytes } = self;
        write!(
            formatter,
            "  {name:<40} {registers:>3} registers {shared_bytes:>6} B shared \
             {stack_bytes:>4} B stack {spill_bytes:>4} B spilled"
        )
    }
}

/// One line for each function, then every warning and remark as the compiler gave it.
pub fn summarize(log: &str) -> String {
    let mut functions: Vec<Usage> = Vec::new();
    let mut remarks = Vec::new();
    for line in log.lines() {
        if let Some((_, name)) = line.split_once("Function properties for ") {
            functions.push(Usage { name, ..Usage::default() });
        } else if let Some(function) = functions.last_mut()
            && (line.contains(": Used ") || line.contains("bytes stack frame"))
        {
            function.read(line);
        } else if !NOISE.iter().any(|noise| line.contains(noise)) {
            remarks.push(line.to_owned());
        }
    }
    functions.sort_by_key(|function| function.name);
    functions.iter().map(Usage::to_string).chain(remarks).map(|line| line + "\n").collect()
}

fn number_before(line: &str, unit: &str) -> Option<u32> {
    line.split_once(unit)?.0.rsplit(' ').next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::summarize;

    const LOG: &str = "\
ptxas info    : (C7510) Potential Performance Loss: wgmma.mma_async instructions are serialized
ptxas info    : 8 bytes gmem
ptxas info    : Compiling entry function 'wide' for 'sm_90a'
ptxas info    : Function properties for wide
    24 bytes stack frame, 16 bytes spill stores, 20 bytes spill loads
ptxas info    : Used 255 registers, used 1 barriers, 24 bytes cumulative stack size, 256 bytes smem
ptxas info    : Compile time = 63.510 ms
ptxas info    : Compiling entry function 'narrow' for 'sm_90a'
ptxas info    : Function properties for narrow
    0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads
ptxas info    : Used 8 registers, used 0 barriers
";

    #[test]
    fn gives_a_line_a_kernel_and_keeps_remarks() {
        let squeeze = |line: &str| line.split_whitespace().collect::<Vec<_>>().join(" ");
        let lines: Vec<String> = summarize(LOG).lines().map(squeeze).collect();
        assert_eq!(lines.len(), 3);
        assert_eq!(lines[0], "narrow 8 registers 0 B shared 0 B stack 0 B spilled");
        assert_eq!(lines[1], "wide 255 registers 256 B shared 24 B stack 16 B spilled");
        assert!(lines[2].contains("Potential Performance Loss"));
    }
}
