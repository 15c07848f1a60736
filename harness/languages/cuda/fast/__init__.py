"""Builds against a thin stand-in for torch's headers, where that cannot change the meaning.

The stand-in is include/, which goes first on the include path. Its types have torch's names, and their
members call the library in runtime/, which is compiled against the real headers. torch's light headers, such
as those of Half and BFloat16, are used as they are, so the device code is the same. shared.py makes the
runtime and a scan of the names that each side declares. If it cannot, every build is a stock build.

A build has four steps:

1. eligibility.py looks up each name of the source on both sides. A name that neither declares passes, and
   fails as it would in torch. One that comes from a header that the real ones happen to include, or from an
   optional part of the stand-in, gets that header through kg_parts.h. ops.py writes the ATen operators. Any
   other difference raises NeedsStock.
2. The source is compiled with torch's flags, and linked to the runtime in place of libtorch.
3. path.py reviews the outcome. An error stands only if the real headers would give it too, and a library
   only if the runtime has the symbols that it needs. Otherwise the stock build decides, which is cached too.
4. The worker loads the runtime, and then the library.

The first step is a scanner and not a compiler. It does not evaluate #if, so code that is switched off can
cause a stock build, and so can a local variable that is named like one of torch's globals. It does not see a
name that is pasted together with ##, and does not read third-party headers on the compiler's default path.
It cannot follow __has_include or an #include through a macro, as CUTLASS has, so those take a stock build.

Most operators are called through the dispatcher's boxed form. That costs the host a little more than in a
stock build, most of all for a long list of tensors. benchmarks/host_times.py compares the two.

To add a name to the stand-in:

1. Declare it in the file under include/kg/ that matches the real header, with the real namespace and
   signature. It must be reachable only from the headers that offer it in torch.
2. If it needs libtorch, declare a kg:: function for it in include/kg/abi.h, and define that in runtime/.
3. Use it in a case of tests/languages/test_fast_differential.py.

The scan and the runtime are remade when their sources change, so eligibility.py stays as it is. An ATen
operator needs no step, unless ops.py lacks the type of an argument. A new header is a file under include/
with the real one's path. A file in kg/ that no other includes is an optional part.
"""
