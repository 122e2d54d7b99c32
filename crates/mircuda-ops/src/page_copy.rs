use std::ptr;

use mircuda::{Compiler, DeviceBuffer, Stream, TypedKernel, cuda_export};

use crate::check::{self, Operand};
use crate::{Result, embedded, params};

cuda_export!(CopyKernel = "copy_pages"(params: params::PageCopyParams));

/// As many as fit in a kernel's 4 KiB of parameters, rounded down to a power of two.
const POOLS_A_LAUNCH: usize = 128;

/// Copies a page in many pools at once, such as all layers' [`KvPages::pools`](crate::KvPages::pools).
#[derive(Clone, Debug)]
pub struct PageCopier {
    kernel: TypedKernel<CopyKernel>,
}

impl PageCopier {
    /// Loads the kernel, which serves every size of page.
    pub fn compile(compiler: &Compiler) -> Result<Self> {
        Ok(Self { kernel: compiler.load(&embedded::PAGE_COPY)?.kernel::<CopyKernel>()? })
    }

    /// Enqueues a copy of page `from` over page `to` in each of `pools`, with a launch for every
    /// 128 of them. A pool is `page_count` equal pages.
    pub fn execute(
        &self,
        stream: &Stream,
        pools: &mut [DeviceBuffer<u32>],
        page_count: usize,
        from: u32,
        to: u32,
    ) -> Result<()> {
        let pages = check::count("the number of pages", page_count)?;
        check::at_most("the page", from.max(to) as usize, page_count - 1)?;
        let moves = pools.iter_mut().map(|pool| {
            let words = Operand("pools", pool).rows(pages)? as usize;
            let start = stream.pointer_mut(pool)?;
            let page = |number: u32| start.wrapping_add(number as usize * words);
            Ok(params::PageMove { source: page(from), target: page(to), words: words as u64 })
        });
        let moves = moves.collect::<Result<Vec<_>>>()?;
        if from == to {
            return Ok(());
        }

        let unused = params::PageMove { source: ptr::null(), target: ptr::null_mut(), words: 0 };
        for moves in moves.chunks(POOLS_A_LAUNCH) {
            let mut params = params::PageCopyParams { moves: [unused; POOLS_A_LAUNCH] };
            params.moves[..moves.len()].copy_from_slice(moves);
            let config = embedded::blocks(moves.len() as u32, 1024, 0);
            // SAFETY: block i makes move i, between two different pages of one pool.
            unsafe { self.kernel.launch(stream, config, (params,)) }?;
        }
        Ok(())
    }
}
