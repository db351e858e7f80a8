defaults:
  - /emotion/csv@_here_
