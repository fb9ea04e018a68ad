"""The tiles of each architecture. `python -m attnfuse_triton.tune` rewrites the rows of one.

A row serves inputs of so many bits, at head dims up to its own. 128x64,w8,s3,r128,d is a tile that
owns 128 tokens and walks in steps of 64, with 8 warps, 3 pipeline stages, at most 128 registers a
thread, and tensor descriptors.
"""

TABLE = """
arch bits dim  prefill              decode               grad_queries         grad_keys
80   16   64   128x64,w4,s3         16x64,w4,s3,r128     128x64,w8,s3         128x32,w8,s3
80   16   128  128x64,w8,s3         16x64,w4,s3          128x32,w8,s3         128x16,w8,s3
80   16   256  64x32,w4,s2          16x64,w4,s2          64x16,w4,s2          64x16,w4,s2
80   16   576  16x32,w4,s3          16x32,w4,s3          -                    -
80   32   64   64x16,w4,s2          16x32,w4,s2          16x32,w4,s2          16x32,w4,s2
80   32   128  16x32,w4,s2          16x32,w4,s2          16x16,w8,s2          16x16,w8,s2
80   32   256  16x16,w4,s2          16x16,w4,s2          16x16,w4,s2          16x16,w4,s2
80   32   576  16x16,w4,s1          16x16,w4,s1          -                    -
86   16   64   128x64,w4,s3         16x64,w4,s3          128x64,w8,s3         128x32,w8,s3
86   16   128  128x64,w8,s3         16x64,w4,s3          128x32,w8,s3         128x16,w8,s3
86   16   256  64x32,w4,s2          16x64,w4,s2          64x16,w4,s2          64x16,w4,s2
86   16   576  16x32,w4,s2          16x32,w4,s2          -                    -
86   32   64   64x16,w4,s2          16x32,w4,s2          16x32,w4,s2          16x32,w4,s2
86   32   128  16x32,w4,s2          16x32,w4,s2          16x16,w8,s2          16x16,w8,s2
86   32   256  16x16,w4,s2          16x16,w4,s2          16x16,w4,s2          16x16,w4,s2
86   32   576  16x16,w4,s1          16x16,w4,s1          -                    -
90   16   64   128x64,w8,s3,r128,d  16x64,w4,s3,r128     128x64,w8,s3,r128,d  128x64,w8,s3,d
90   16   128  128x128,w8,s3,d      16x64,w4,s3          128x64,w8,s3,d       128x32,w8,s3,d
90   16   256  128x32,w8,s4,d       16x64,w4,s3          128x32,w8,s3,d       128x32,w8,s3,d
90   16   576  32x64,w8,s2          16x32,w4,s3          -                    -
90   32   64   128x32,w8,s2         16x32,w4,s2          128x16,w8,s2         128x16,w8,s2
90   32   128  128x32,w8,s2         16x32,w4,s2          64x16,w4,s2          64x16,w4,s2
90   32   256  16x32,w4,s2          16x16,w4,s2          16x16,w4,s2          16x16,w4,s2
90   32   576  16x16,w4,s2          16x16,w4,s2          -                    -
100  16   64   128x64,w8,s3,d       16x64,w4,s3,r128     128x64,w8,s3,r128,d  128x64,w8,s3,d
100  16   128  128x64,w8,s3,d       16x64,w4,s3          128x64,w8,s3,d       128x32,w8,s3,d
100  16   256  128x64,w8,s2,d       16x64,w4,s3          128x32,w8,s2,d       128x32,w8,s2,d
100  16   576  32x64,w8,s2          16x32,w4,s3          -                    -
100  32   64   16x32,w4,s2          16x32,w4,s2          16x32,w4,s2          16x32,w4,s2
100  32   128  16x32,w4,s2          16x32,w4,s2          16x16,w8,s2          16x16,w8,s2
100  32   256  16x32,w4,s2          16x16,w4,s2          16x16,w4,s2          16x16,w4,s2
100  32   576  16x16,w4,s2          16x16,w4,s2          -                    -
"""
